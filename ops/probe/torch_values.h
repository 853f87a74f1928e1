// Converts between LibTorch's values and those of ops/, which need no torch. The probe and the
// tracer share it.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/ivalue.h>

#include "ops/op_call.h"

namespace memplan {

using Arguments = c10::ArrayRef<c10::IValue>;

// Throws Unsupported for a dtype that has no DType.
DType to_dtype(c10::ScalarType type);
inline c10::ScalarType to_scalar_type(DType dtype) { return static_cast<c10::ScalarType>(dtype); }

// The offset in elements, modulo 32 bytes. Only that alignment can affect which kernel runs.
inline std::int64_t aligned_offset(const at::Tensor& tensor) {
  const auto item = static_cast<std::int64_t>(tensor.itemsize());
  return tensor.storage_offset() * item % 32 / item;
}

// Any tensor that is not on the CPU counts as on the device.
TensorSpec to_spec(const at::Tensor& tensor);
// Generators, streams and other objects become None.
Value to_value(const c10::IValue& value);

// A tensor of `backend` over `storage`, made without the dispatcher.
at::Tensor make_view(c10::Storage storage, c10::DispatchKey backend, c10::ScalarType dtype,
                     c10::IntArrayRef sizes, c10::IntArrayRef strides, std::int64_t offset);
c10::Storage make_storage(Bytes bytes, c10::Allocator* allocator);

// The inverse of to_value for a schema's `type`. `make_tensor` gives each defined tensor.
c10::IValue from_value(const Value& value, const c10::Type& type,
                       const std::function<at::Tensor(const TensorSpec&)>& make_tensor);

// Takes a name such as "aten::add.Tensor". Empty if this torch has no such op.
std::optional<c10::OperatorHandle> find_op(std::string_view name);
// Throws BadInput unless this torch has the op, with that many arguments.
c10::OperatorHandle op_of(const OpCall& call);

// For each result, the index of the argument that it returns according to the schema, or -1.
std::vector<int> returned_arguments(const c10::FunctionSchema& schema);

template <class Visit>
void for_each_torch_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    visit(value.toTensor());
  } else if (value.isList() && !value.isIntList()) {
    for (const c10::IValue& item : value.toListRef()) {
      if (item.isTensor()) visit(item.toTensor());
    }
  }
}

}  // namespace memplan
