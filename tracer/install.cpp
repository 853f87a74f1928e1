#include "tracer/install.h"

#include <unordered_set>
#include <utility>
#include <vector>

namespace memplan::tracer {
namespace {

class KernelAdapter final : public c10::OperatorKernel {
 public:
  explicit KernelAdapter(BoxedKernel kernel) : kernel_(std::move(kernel)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    kernel_(op, keys, stack);
  }

 private:
  BoxedKernel kernel_;
};

// Hides "Overriding a previously registered kernel".
class SilentWarnings final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& /*warning*/) override {}
};

struct Overrides {
  std::vector<c10::RegistrationHandleRAII> registrations;
  std::unordered_set<c10::OperatorName> on_device;
};

Overrides& overrides() {
  static auto* const instance = new Overrides;
  return *instance;
}

}  // namespace

void override_kernel(const c10::OperatorHandle& op, c10::DispatchKey key, BoxedKernel kernel) {
  SilentWarnings silent;
  const c10::WarningUtils::WarningHandlerGuard guard(&silent);
  auto boxed =
      c10::BoxedKernel::makeFromFunctor(std::make_unique<KernelAdapter>(std::move(kernel)));
  overrides().registrations.push_back(c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), key, c10::KernelFunction::makeFromBoxedKernel(std::move(boxed)),
      std::nullopt, nullptr, "memplan"));
  if (key == c10::DispatchKey::CUDA) overrides().on_device.insert(op.operator_name());
}

void override_kernels(std::initializer_list<std::string_view> names, const BoxedKernel& kernel) {
  for (const std::string_view name : names) {
    if (const auto op = find_op(name)) override_kernel(*op, c10::DispatchKey::CUDA, kernel);
  }
}

bool is_overridden(const c10::OperatorHandle& op) {
  return overrides().on_device.contains(op.operator_name());
}

}  // namespace memplan::tracer
