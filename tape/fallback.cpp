#include "tape/fallback.h"

#include <atomic>

#include "tape/tape.h"
#include "tape/watch.h"

namespace memplan::tape {
namespace {

std::atomic<int> key_users = 0;

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey);
  if (key_users == 0) turn_key_off_if_unused();
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  if (calls_other_ops(op, keys)) {
    // `tensor.data = other` is not an op, but it starts by calling this one.
    if (op.operator_name().name == std::string_view("aten::_has_compatible_shallow_copy_type"))
      announce_rebinding(arguments[0].toTensor(), arguments[1].toTensor());
    op.redispatchBoxed(keys, stack);
    return;
  }
  Watch::report(op, arguments);
  // An ATen op touches only its arguments. Another library's op may not, so the ops that it calls
  // stay visible.
  const c10::impl::ExcludeDispatchKeyGuard inner_ops(is_aten(op) ? c10::DispatchKeySet(kKey)
                                                                 : c10::DispatchKeySet());
  if (Tape::take(op, keys, stack)) return;
  announce_writes(op, arguments);
  op.redispatchBoxed(keys, stack);
}

}  // namespace

KeyUser::KeyUser() { ++key_users; }

KeyUser::~KeyUser() { --key_users; }

void turn_key_on() {
  [[maybe_unused]] static const auto* const registration =
      new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerFallback(
          kKey, c10::KernelFunction::makeFromBoxedFunction<&intercept>(), "memplan"));
  c10::impl::tls_set_dispatch_key_included(kKey, true);
}

void turn_key_off_if_unused() {
  if (key_users == 0) c10::impl::tls_set_dispatch_key_included(kKey, false);
}

}  // namespace memplan::tape
