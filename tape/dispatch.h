#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <optional>
#include <string_view>
#include <vector>

// How the tape sees ops. A Python dispatch mode would take longer than most ops take to launch.
namespace memplan::tape {

// Above autocast and autograd. No key below them is free in every torch release.
inline constexpr c10::DispatchKey kKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

// "add" for aten::add.Tensor.
std::string_view name_of(const c10::OperatorHandle& op);
bool is_aten(const c10::OperatorHandle& op);
// Whether its kernel only calls ops, which come by in their turn: a composite, or autocast's casts.
bool calls_other_ops(const c10::OperatorHandle& op, c10::DispatchKeySet keys);
bool is_view(const c10::OperatorHandle& op);
// Whether, called as it is now, it would give the same results from the same operands.
bool is_repeatable(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   c10::ArrayRef<c10::IValue> arguments);

// What an op does to the tensors in one of its arguments.
enum class Use : std::uint8_t {
  kNone,     // it takes a view, or looks only at shapes
  kRead,     // it reads their elements
  kReshape,  // it changes their sizes or strides in place, which counts as a new version
  kWrite,    // it writes to them, whether or not its schema says so
};
Use use_of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, std::size_t index);

// A Python number arrives as a tensor too, and is none of these.
inline bool is_operand(const at::Tensor& tensor) {
  return tensor.defined() && !tensor.unsafeGetTensorImpl()->is_wrapped_number();
}
std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values);
std::vector<at::Tensor> written_by(const c10::OperatorHandle& op,
                                   c10::ArrayRef<c10::IValue> arguments);

// While it lives, no tape, dispatch mode or autograd sees what runs.
class Unobserved {
 public:
  Unobserved();
  Unobserved(const Unobserved&) = delete;
  Unobserved& operator=(const Unobserved&) = delete;
  ~Unobserved();

 private:
  c10::impl::ExcludeDispatchKeyGuard no_tape_{kKey};
  c10::NoGradGuard no_gradients_;
  std::optional<c10::impl::TorchDispatchModeTLS> modes_;
};

}  // namespace memplan::tape
