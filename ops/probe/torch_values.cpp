#include "ops/probe/torch_values.h"

#include <ATen/core/List.h>
#include <ATen/core/jit_type.h>

#include "core/errors.h"

namespace memplan {

static_assert(static_cast<int>(c10::kBFloat16) == static_cast<int>(DType::kBF16) &&
              static_cast<int>(c10::kFloat8_e4m3fn) == static_cast<int>(DType::kF8E4M3) &&
              static_cast<int>(c10::kUInt64) == static_cast<int>(DType::kU64) &&
              static_cast<int>(c10::kFloat4_e2m1fn_x2) == static_cast<int>(DType::kF4x2));

DType to_dtype(c10::ScalarType type) {
  if (const auto dtype = dtype_with_code(static_cast<std::int64_t>(type))) return *dtype;
  throw Unsupported(std::string("memplan cannot trace tensors of dtype ") + c10::toString(type) +
                    ": store them as uint8");
}

TensorSpec to_spec(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  Place place = tensor.is_cpu() ? Place::kHost : Place::kDevice;
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) place = Place::kNumber;
  return {.place = place,
          .dtype = to_dtype(tensor.scalar_type()),
          .sizes = tensor.sizes().vec(),
          .strides = tensor.strides().vec(),
          .offset = place == Place::kDevice ? aligned_offset(tensor) : 0};
}

Value to_value(const c10::IValue& value) {
  if (value.isTensor()) return {to_spec(value.toTensor())};
  if (value.isBool()) return {value.toBool()};
  if (value.isInt()) return {value.toInt()};
  if (value.isDouble()) return {value.toDouble()};
  if (value.isComplexDouble()) return {value.toComplexDouble().real()};
  if (value.isString()) return {value.toStringRef()};
  if (value.isDevice()) return {c10::DeviceTypeName(value.toDevice().type(), true)};
  if (!value.isList()) return {};
  Value::List items;
  for (const c10::IValue& item : value.toListRef()) items.push_back(to_value(item));
  return {std::move(items)};
}

at::Tensor make_view(c10::Storage storage, c10::DispatchKey backend, c10::ScalarType dtype,
                     c10::IntArrayRef sizes, c10::IntArrayRef strides, std::int64_t offset) {
  at::Tensor tensor = at::detail::make_tensor_base<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(backend), c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

c10::Storage make_storage(Bytes bytes, c10::Allocator* allocator) {
  return {c10::Storage::use_byte_size_t(), bytes, allocator, /*resizable=*/true};
}

c10::IValue from_value(const Value& value, const c10::Type& type,
                       const std::function<at::Tensor(const TensorSpec&)>& make_tensor) {
  if (const auto* optional = type.castRaw<c10::OptionalType>()) {
    return value.is_none() ? c10::IValue()
                           : from_value(value, *optional->getElementType(), make_tensor);
  }
  if (const auto* list_type = type.castRaw<c10::ListType>()) {
    c10::impl::GenericList items(list_type->getElementType());
    for (const Value& item : value.list()) {
      items.push_back(from_value(item, *list_type->getElementType(), make_tensor));
    }
    return items;
  }
  if (type.kind() == c10::TypeKind::TensorType) {
    return value.tensor().defined() ? make_tensor(value.tensor()) : at::Tensor();
  }
  if (const auto* text = std::get_if<std::string>(&value.held)) {
    return type.kind() == c10::TypeKind::DeviceObjType ? c10::IValue(c10::Device(*text)) : *text;
  }
  if (const auto* truth = std::get_if<bool>(&value.held)) return *truth;
  if (const auto* whole = std::get_if<std::int64_t>(&value.held)) return *whole;
  return value.is_none() ? c10::IValue() : value.number();
}

std::optional<c10::OperatorHandle> find_op(std::string_view name) {
  const std::size_t dot = name.find('.');
  const std::string overload(dot == std::string_view::npos ? "" : name.substr(dot + 1));
  return c10::Dispatcher::singleton().findSchema({std::string(name.substr(0, dot)), overload});
}

c10::OperatorHandle op_of(const OpCall& call) {
  const auto op = find_op(call.op);
  if (!op || op->schema().arguments().size() != call.arguments.size()) {
    throw BadInput("this torch has no op " + call.op + " that takes those arguments");
  }
  return *op;
}

std::vector<int> returned_arguments(const c10::FunctionSchema& schema) {
  std::vector<int> indices;
  for (const c10::Argument& result : schema.returns()) {
    int& index = indices.emplace_back(-1);
    if (result.alias_info() == nullptr || !result.alias_info()->isWrite()) continue;
    for (std::size_t i = 0; i < schema.arguments().size(); ++i) {
      const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
      if (alias != nullptr && alias->beforeSets() == result.alias_info()->beforeSets()) {
        index = static_cast<int>(i);
      }
    }
  }
  return indices;
}

}  // namespace memplan
