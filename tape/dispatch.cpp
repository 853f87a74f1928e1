#include "tape/dispatch.h"

#include <algorithm>
#include <array>

#include "ops/probe/torch_values.h"

namespace memplan::tape {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using Modes = c10::impl::TorchDispatchModeTLS;

constexpr std::array<std::string_view, 8> kNotRepeatable{
    "empty", "new_empty", "resize", "set_", "_cudnn_rnn", "_local_scalar", "lift", "record_stream"};
constexpr std::array kUnsteady{at::Tag::dynamic_output_shape, at::Tag::data_dependent_output,
                               at::Tag::inplace_view};
constexpr DispatchKeySet kTransforms{DispatchKey::FuncTorchDynamicLayerFrontMode,
                                     DispatchKey::VmapMode, DispatchKey::Functionalize,
                                     DispatchKey::Tracer};

bool is_aten(const c10::OperatorHandle& op) {
  return op.operator_name().name.starts_with("aten::");
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

}  // namespace

std::string_view name_of(const c10::OperatorHandle& op) {
  const std::string_view name = op.operator_name().name;
  return name.substr(name.rfind(':') + 1);
}

bool calls_other_ops(const c10::OperatorHandle& op, DispatchKeySet keys) {
  // Another library's composite may also write through pointers.
  if (!is_aten(op)) return false;
  // The set has autocast's key only if the op has a kernel there.
  if (keys.has_any(c10::autocast_dispatch_keyset)) return true;
  const DispatchKey backend =
      (keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect))
          .highestPriorityTypeId();
  return op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(backend);
}

bool is_view(const c10::OperatorHandle& op) {
  return name_of(op) == "_unsafe_view" ||
         std::ranges::any_of(op.schema().arguments(), [](const c10::Argument& argument) {
           return argument.alias_info() != nullptr && !argument.alias_info()->isWrite();
         });
}

bool is_repeatable(const c10::OperatorHandle& op, DispatchKeySet keys, Arguments arguments) {
  // With gradients off, this may be a custom Function, whose own kernels write unseen. A mode or a
  // transform may change what the op does.
  if (!is_aten(op) || !c10::GradMode::is_enabled() || Modes::stack_len() > 0 ||
      keys.has_any(kTransforms)) {
    return false;
  }
  const std::vector<c10::Argument>& declared = op.schema().arguments();
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isGenerator()) return false;
    if (is_written(declared[i]) && (i > 0 || !arguments[i].isTensor())) return false;
  }
  return std::ranges::none_of(kUnsteady, [&](at::Tag tag) { return op.hasTag(tag); }) &&
         std::ranges::none_of(kNotRepeatable, [&](std::string_view start) {
           return name_of(op).starts_with(start);
         });
}

std::vector<at::Tensor> tensors_in(Arguments values) {
  std::vector<at::Tensor> found;
  for (const c10::IValue& value : values) {
    for_each_torch_tensor(value, [&](const at::Tensor& tensor) {
      if (is_operand(tensor)) found.push_back(tensor);
    });
  }
  return found;
}

std::vector<at::Tensor> written_by(const c10::OperatorHandle& op, Arguments arguments) {
  std::vector<c10::IValue> written;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (is_written(op.schema().arguments()[i])) written.push_back(arguments[i]);
  }
  return tensors_in(written);
}

Unobserved::Unobserved() {
  if (Modes::stack_len() == 0) return;
  modes_ = Modes::get_state();
  Modes::set_state({});
}

Unobserved::~Unobserved() {
  if (modes_) Modes::set_state(std::move(*modes_));
}

}  // namespace memplan::tape
