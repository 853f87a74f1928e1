#pragma once

#include <ATen/core/Tensor.h>

#include <bit>
#include <cstdint>

// Tensors and storages arrive as their `_cdata`, which spares the build all of torch's Python
// headers.
namespace memplan::bindings {

inline at::Tensor tensor_at(std::uintptr_t cdata) {
  using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  return at::Tensor(Pointer::reclaim_copy(std::bit_cast<c10::TensorImpl*>(cdata)));
}

inline c10::StorageImpl& storage_at(std::uintptr_t cdata) {
  return *std::bit_cast<c10::StorageImpl*>(cdata);
}

}  // namespace memplan::bindings
