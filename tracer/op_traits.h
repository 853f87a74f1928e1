// What the tracer needs to know of an op, worked out once from its name, tags and schema.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string>
#include <vector>

#include "core/trace.h"
#include "ops/footprint_model.h"
#include "ops/probe/torch_values.h"

namespace memplan::tracer {

struct OpTraits {
  explicit OpTraits(const c10::OperatorHandle& op);

  struct Parameter {
    bool written = false;
    bool overwritten = false;  // written without being read
    // A float whose value cannot change what is allocated, so it is left out of the call's
    // signature. Otherwise Adam's bias correction, for example, would make each step's call a new
    // one.
    bool value_is_irrelevant = false;
    bool is_generator = false;
  };

  [[nodiscard]] Arguments arguments(const c10::Stack& stack) const {
    return torch::jit::last(stack, parameters.size());
  }
  // Replaces the arguments on the stack with the results.
  void give(c10::Stack& stack, c10::Stack results) const;

  [[nodiscard]] OpKind kind() const { return {elementwise, !returned.empty() && returned[0] >= 0}; }
  [[nodiscard]] MathFlags flags() const;
  [[nodiscard]] OpCall describe(Arguments arguments) const;
  // Appends a key that is equal for two calls exactly when describe() is, and much cheaper to make.
  void append_key(Arguments arguments, std::string& key) const;

  c10::OperatorHandle handle;
  std::string name;  // "aten::add.Tensor"
  std::string base;  // "add"
  TextId text;
  std::vector<Parameter> parameters;
  std::vector<int> returned;  // see returned_arguments
  bool custom;
  bool elementwise;
  bool random;
  bool uses_cudnn;
  bool uses_blas;
  bool takes_host_tensors;
};

}  // namespace memplan::tracer
