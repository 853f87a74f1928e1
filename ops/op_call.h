// One call of an op as plain values, with no data and no torch types.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "ops/tensor_spec.h"

namespace memplan {

// An argument or result of an op. A dtype or a torch Layout is an integer, and a device a string.
struct Value {
  using List = std::vector<Value>;
  std::variant<std::monostate, bool, std::int64_t, double, std::string, TensorSpec, List> held{};

  [[nodiscard]] bool is_none() const { return std::holds_alternative<std::monostate>(held); }
  // Each accessor throws Error for a value of another kind.
  [[nodiscard]] bool flag() const { return number() != 0; }
  [[nodiscard]] std::int64_t integer() const;
  [[nodiscard]] double number() const;
  // None counts as an undefined tensor, or an empty list.
  [[nodiscard]] const TensorSpec& tensor() const;
  [[nodiscard]] const List& list() const;
  // A list of integers, or just one.
  [[nodiscard]] Dims dims() const;

  bool operator==(const Value&) const = default;
};

// Calls `visit` on each tensor in a value, defined or not.
template <class V, class Visit>
void for_each_tensor(V& value, const Visit& visit) {
  if (auto* tensor = std::get_if<TensorSpec>(&value.held)) {
    visit(*tensor);
  } else if (auto* list = std::get_if<Value::List>(&value.held)) {
    for (auto& item : *list) for_each_tensor(item, visit);
  }
}

// Global switches that change what kernels allocate. A call carries those that concern its op.
struct MathFlags {
  bool deterministic = false;
  bool tf32 = false;
  bool cudnn_benchmark = false;
  bool cudnn_deterministic = false;
  bool cudnn_disabled = false;
  DType default_dtype = DType::kF32;

  bool operator==(const MathFlags&) const = default;
};

// All that decides an op's footprint, given the GPU and its libraries.
struct OpCall {
  std::string op;  // with its overload: "aten::add.Tensor"
  Value::List arguments;
  MathFlags flags{};

  bool operator==(const OpCall&) const = default;
};

}  // namespace memplan
