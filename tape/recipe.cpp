#include "tape/recipe.h"

#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/ScopeExit.h>

#include <utility>

#include "core/errors.h"

// From <ATen/autocast_mode.h>, which is slow to compile because it includes every op's headers.
namespace at::autocast {
TORCH_API bool is_autocast_enabled(DeviceType device_type);
TORCH_API void set_autocast_enabled(DeviceType device_type, bool enabled);
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API void set_autocast_dtype(DeviceType device_type, ScalarType dtype);
}  // namespace at::autocast

namespace memplan::tape {
namespace {

const at::Tensor& placeholder() {
  static const auto* const instance = new at::Tensor(at::detail::make_tensor<c10::TensorImpl>(
      c10::DispatchKeySet(c10::DispatchKey::Meta), caffe2::TypeMeta::Make<float>(), c10::kMeta));
  return *instance;
}

// With `next()` in the place of each operand.
template <class Next>
c10::IValue replaced(const c10::IValue& value, const Next& next) {
  if (value.isTensor()) return is_operand(value.toTensor()) ? c10::IValue(next()) : value;
  if (!value.isList() || value.isIntList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (std::size_t i = 0; i < list.size(); ++i) list.set(i, replaced(list.get(i), next));
  return list;
}

at::Tensor random_state_of(c10::Device device) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

void set_random_state(c10::Device device, const at::Tensor& state) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state);
}

}  // namespace

at::Tensor View::get() const {
  // Not by recursion: a chain may be longer than the stack.
  for (std::vector pending{value}; !pending.empty();) {
    const std::shared_ptr<Recipe> recipe = pending.back()->recipe;
    if (!recipe) {
      pending.pop_back();
      continue;
    }
    const std::size_t before = pending.size();
    recipe->add_missing(pending);
    if (pending.size() == before) recipe->run();
  }
  return geometry.over(value->held->storage());
}

Recipe::Recipe(const Call& call, std::vector<StandIn> inputs, c10::Device device)
    : op_(call.op),
      device_(device),
      overwrites_(call.target != nullptr),
      inputs_(std::move(inputs)) {
  for (const c10::IValue& argument : call.arguments)
    arguments_.push_back(replaced(argument, placeholder));
  if (op_.hasTag(at::Tag::nondeterministic_seeded)) random_state_ = random_state_of(device);
  if (at::autocast::is_autocast_enabled(device.type()))
    autocast_ = at::autocast::get_autocast_dtype(device.type());
}

// Not by recursion either.
Recipe::~Recipe() {
  thread_local std::vector<std::vector<StandIn>>* waiting = nullptr;
  if (waiting != nullptr) {
    waiting->push_back(std::move(inputs_));
    return;
  }
  std::vector<std::vector<StandIn>> own;
  waiting = &own;
  inputs_.clear();
  while (!own.empty()) {
    const std::vector<StandIn> last = std::move(own.back());
    own.pop_back();
  }
  waiting = nullptr;
}

void Recipe::yields(const Output& output) {
  results_.push_back({output.index, Geometry(output.tensor), output.value});
}

void Recipe::add_missing(std::vector<std::shared_ptr<Value>>& pending) const {
  for (const StandIn& input : inputs_) {
    const View* view = std::get_if<View>(&input);
    if (view != nullptr && view->value->recipe) pending.push_back(view->value);
  }
}

// The first input, or a copy of it if anything else may yet read it.
at::Tensor Recipe::target() const {
  const View& view = std::get<View>(inputs_.front());
  const c10::Storage storage = view.value->held->storage();
  const bool is_ours_alone =
      view.value.use_count() == 1 && view.value->held.use_count() == 1 && storage.use_count() == 2;
  return view.geometry.over(is_ours_alone ? storage : bytes_of(storage).clone().storage());
}

c10::Stack Recipe::filled_arguments() const {
  std::size_t count = 0;
  const auto next = [&]() -> at::Tensor {
    const StandIn& input = inputs_[count++];
    if (count == 1 && overwrites_) return target();
    return std::visit([](const auto& each) { return each.get(); }, input);
  };
  c10::Stack stack;
  for (const c10::IValue& argument : arguments_) stack.push_back(replaced(argument, next));
  return stack;
}

void Recipe::run() {
  c10::Stack stack = filled_arguments();
  {
    const c10::DeviceType type = device_.type();
    const bool had_autocast = at::autocast::is_autocast_enabled(type);
    const c10::ScalarType dtype = at::autocast::get_autocast_dtype(type);
    const at::Tensor draws = random_state_.defined() ? random_state_of(device_) : at::Tensor();
    const auto restore = c10::make_scope_exit([&] {
      at::autocast::set_autocast_enabled(type, had_autocast);
      at::autocast::set_autocast_dtype(type, dtype);
      if (draws.defined()) set_random_state(device_, draws);
    });
    at::autocast::set_autocast_enabled(type, autocast_.has_value());
    at::autocast::set_autocast_dtype(type, autocast_.value_or(dtype));
    if (draws.defined()) set_random_state(device_, random_state_);
    // As in the forward pass, for the kernels that look.
    const c10::AutoGradMode gradients(true);
    const at::AutoDispatchBelowADInplaceOrView no_graph;
    op_.callBoxed(stack);
  }
  const std::vector<at::Tensor> tensors = tensors_in(stack);
  for (const Result& result : results_) {
    const std::shared_ptr<Value> value = result.value.lock();
    if (!value || value->recipe.get() != this) continue;
    if (result.index >= tensors.size() || Geometry(tensors[result.index]) != result.geometry) {
      throw Unsupported(value->key + " was laid out differently when it was recomputed. Keep " +
                        "torch's settings the same in the backward pass as in the forward pass");
    }
    value->held = std::make_shared<Held>(tensors[result.index]);
    value->recipe = nullptr;
  }
}

}  // namespace memplan::tape
