#include "tape/planned_tape.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace memplan::tape {

// Of one run of a section. They come back when the backward pass reaches the run after it.
class PlannedTape::Offloads {
 public:
  explicit Offloads(const Offloads* earlier) {
    if (earlier != nullptr) earlier_ = earlier->own;
  }

  void reach() {
    if (is_reached_) return;
    // The latest to be made is the first to be needed.
    for (const auto* list : {&own, &earlier_}) {
      for (const std::weak_ptr<Held>& each : std::views::reverse(*list)) {
        if (const std::shared_ptr<Held> held = each.lock()) held->prefetch();
      }
    }
    is_reached_ = true;
  }

  std::vector<std::weak_ptr<Held>> own;

 private:
  std::vector<std::weak_ptr<Held>> earlier_;
  bool is_reached_ = false;
};

PlannedTape::PlannedTape(c10::Device device, std::unordered_set<StorageId> persistent,
                         std::shared_ptr<const Plan> plan, Send send)
    : Tape(device, std::move(persistent)),
      plan_(std::move(plan)),
      send_(std::move(send)),
      streams_{current_stream(device)} {}

void PlannedTape::begin_section(const std::string& name) {
  static const Decisions kKeepAll;
  const auto found = plan_->find(name);
  decisions_ = found == plan_->end() ? &kKeepAll : &found->second;
  sources_.clear();
  for (const std::string& key : decisions_->offload)
    sources_.insert(key.substr(0, key.find_first_of(".<")));
  offloads_ = std::make_shared<Offloads>(offloads_.get());
}

// A section's offloads are copied while the next one runs, and their memory is freed at its end.
void PlannedTape::end_section(bool is_last) {
  release_what_left();
  for (const std::weak_ptr<Held>& each : offloads_->own) {
    const std::shared_ptr<Held> held = each.lock();
    if (auto trip = held ? held->send(send_, streams_) : nullptr)
      leaving_.emplace_back(each, std::move(trip));
  }
  if (is_last) release_what_left();
}

void PlannedTape::release_what_left() {
  for (const auto& [each, trip] : std::exchange(leaving_, {})) {
    trip->finish();
    if (const std::shared_ptr<Held> held = each.lock()) held->release();
  }
}

bool PlannedTape::follows(const std::string& key) const {
  return decisions_->recompute.contains(key) || sources_.contains(key);
}

bool PlannedTape::is_at_home() {
  const c10::Stream stream = current_stream(device());
  if (std::ranges::find(streams_, stream) == streams_.end()) streams_.push_back(stream);
  return stream == streams_.front();
}

std::shared_ptr<Held> PlannedTape::holder_of(const at::Tensor& tensor) const {
  const auto found = holders_.find(id_of(tensor));
  return found != holders_.end() && found->second.version == version_of(tensor)
             ? found->second.held.lock()
             : nullptr;
}

bool PlannedTape::stays(const at::Tensor& tensor) const {
  const auto found = kept_.find(id_of(tensor));
  return is_persistent(tensor) || (found != kept_.end() && !found->second.expired());
}

View PlannedTape::view_of(const Operand& operand, bool may_recompute) {
  const auto& [tensor, value] = operand;
  if (!value->held && !(value->recipe && may_recompute)) {
    value->recipe = nullptr;
    value->held = holder_of(tensor);
    if (!value->held) {
      value->held = std::make_shared<Held>(tensor);
      holders_.insert_or_assign(id_of(tensor),
                                Holder{value->guard, version_of(tensor), value->held});
      if (decisions_->offload.contains(value->key) && !stays(tensor))
        offloads_->own.push_back(value->held);
    }
  }
  return {value, Geometry(tensor)};
}

Saved PlannedTape::save(const std::shared_ptr<Kept>& kept, const std::string& key) {
  const auto from = [this](auto source) {
    return Saved{[offloads = offloads_, unpacking = unpacking_, source = std::move(source)] {
      const std::scoped_lock lock(*unpacking);
      const Unobserved unobserved;
      offloads->reach();
      return at::Tensor(source->get());
    }};
  };
  const at::Tensor& tensor = kept->get();
  if (!is_plain(tensor)) return from(kept);
  if (has_value(tensor) || holders_.contains(id_of(tensor)) || decisions_->offload.contains(key))
    return from(std::optional(view_of({tensor, value_of(tensor, key)}, is_at_home())));
  kept_[id_of(tensor)] = kept;
  return from(kept);
}

void PlannedTape::before_write(const at::Tensor& tensor) {
  if (const std::shared_ptr<Held> held = holder_of(tensor)) held->preserve();
  holders_.erase(id_of(tensor));
}

void PlannedTape::run(const Call& call) {
  const bool is_wanted = call.can_repeat && decisions_->recompute.contains(call.key);
  if (!is_wanted || (call.target && !call.target->recipe) || !is_at_home()) {
    call.run();
    return;
  }
  // These update their running statistics without saying so.
  const bool has_statistics = call.key.find("batch_norm") != std::string::npos;
  std::vector<StandIn> inputs;
  for (const Operand& input : call.inputs) {
    if (has_statistics && input.tensor.dim() == 1 && !input.tensor.requires_grad()) {
      const Unobserved unobserved;
      inputs.emplace_back(Kept(input.tensor.clone()));
    } else if (input.value) {
      inputs.emplace_back(view_of(input, true));
    } else {
      inputs.emplace_back(Kept(input.tensor));
    }
  }
  const auto recipe = std::make_shared<Recipe>(call, std::move(inputs), device());
  for (const Output& output : call.run()) {
    output.value->recipe = recipe;
    recipe->yields(output);
  }
}

}  // namespace memplan::tape
