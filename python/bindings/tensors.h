// Takes tensors and storages from Python. They arrive as their `_cdata` addresses, so that the
// build needs none of torch's Python headers.
#pragma once

#include <ATen/core/Tensor.h>

#include <bit>
#include <cstdint>

namespace memplan::bindings {

inline at::Tensor tensor_at(std::uintptr_t cdata) {
  using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  return at::Tensor(Pointer::reclaim_copy(std::bit_cast<c10::TensorImpl*>(cdata)));
}

inline c10::StorageImpl& storage_at(std::uintptr_t cdata) {
  return *std::bit_cast<c10::StorageImpl*>(cdata);
}

}  // namespace memplan::bindings
