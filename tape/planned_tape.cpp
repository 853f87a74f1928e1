#include "tape/planned_tape.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace memplan::tape {

// The offloads of one run of a section. They are fetched one run ahead of their use: when the
// backward pass reaches the run that followed theirs in the forward pass.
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
  const bool has_keys = !decisions_->recompute.empty() || !decisions_->offload.empty();
  section_has_matched_ = has_keys ? &has_matched_[name] : nullptr;
  sources_.clear();
  for (const std::string& key : decisions_->offload)
    sources_.insert(key.substr(0, key.find_first_of(".<")));
  offloads_ = std::make_shared<Offloads>(offloads_.get());
}

std::vector<std::string> PlannedTape::unmatched_sections() const {
  std::vector<std::string> names;
  for (const auto& [name, has_matched] : has_matched_) {
    if (!has_matched) names.push_back(name);
  }
  return names;
}

// A section's offloads are copied while the next section runs, and freed when that one ends.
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

// Whether the current stream is the one on which the tape was made. Only what runs there is
// recomputed, because a recipe does not wait for other streams.
bool PlannedTape::is_at_home() {
  const c10::Stream stream = current_stream(device());
  if (std::ranges::find(streams_, stream) == streams_.end()) streams_.push_back(stream);
  return stream == streams_.front();
}

// What already holds the tensor's present contents, from this section or an earlier one.
std::shared_ptr<Held> PlannedTape::holder_of(const at::Tensor& tensor) const {
  const auto found = holders_.find(id_of(tensor));
  if (found == holders_.end() || found->second.version != version_of(tensor)) return nullptr;
  std::shared_ptr<Held> held = found->second.held.lock();
  return held && held->matches_original() ? held : nullptr;
}

// Whether something else keeps it on the device, so that offloading it would free nothing.
bool PlannedTape::stays(const at::Tensor& tensor) const {
  const auto found = kept_.find(id_of(tensor));
  return is_persistent(tensor) || (found != kept_.end() && !found->second.expired());
}

// The value keeps its recipe if it has one and `may_recompute`. Otherwise it is held.
View PlannedTape::view_of(const Operand& operand, bool may_recompute) {
  const auto& [tensor, value] = operand;
  if (!value->held && !(value->recipe && may_recompute)) {
    const bool is_offloaded = decisions_->offload.contains(value->key);
    if (is_offloaded) *section_has_matched_ = true;
    std::shared_ptr<Held> held = holder_of(tensor);
    if (!held) {
      held = Held::of(tensor, streams_.front());
      holders_.insert_or_assign(id_of(tensor), Holder{value->guard, version_of(tensor), held});
      if (is_offloaded && !stays(tensor)) offloads_->own.push_back(held);
    }
    value->hold(std::move(held));
  }
  return {value, Geometry(tensor)};
}

std::shared_ptr<SavedStorage> PlannedTape::saved_storage_of(const at::Tensor& tensor) {
  std::weak_ptr<SavedStorage>& entry = saved_storages_[id_of(tensor)];
  std::shared_ptr<SavedStorage> saved = entry.lock();
  if (!saved || saved->written()) entry = saved = SavedStorage::of(tensor);
  return saved;
}

Saved PlannedTape::save(const std::shared_ptr<Kept>& kept, const std::string& key) {
  const auto from = [this](auto get) {
    return Saved([offloads = offloads_, unpacking = unpacking_, get = std::move(get)] {
      const std::scoped_lock lock(*unpacking);
      const Unobserved unobserved;
      offloads->reach();
      return get();
    });
  };
  const at::Tensor& tensor = kept->get();
  const bool is_planned =
      is_plain(tensor) &&
      (has_value(tensor) || holders_.contains(id_of(tensor)) || decisions_->offload.contains(key));
  if (!is_planned) {
    if (is_plain(tensor)) kept_[id_of(tensor)] = kept;
    return from([kept] { return kept->get(); });
  }
  return from([view = view_of({tensor, value_of(tensor, key)}, is_at_home()),
               storage = saved_storage_of(tensor), version = Version(tensor)] {
    version.check();
    at::Tensor unpacked = view.geometry.over(storage->written() ? storage->written()
                                                                : storage->choose(view.storage()));
    version.share_with(unpacked);
    return unpacked;
  });
}

void PlannedTape::before_write(const at::Tensor& tensor) { holders_.erase(id_of(tensor)); }

void PlannedTape::run(const Call& call) {
  const bool is_wanted = call.can_repeat && decisions_->recompute.contains(call.key);
  if (!is_wanted || (call.target && !call.target->recipe) || !is_at_home()) {
    call.run();
    return;
  }
  *section_has_matched_ = true;
  // Batch norm updates its running statistics although its schema does not say so. The recipe gets
  // copies, so that they are not updated twice.
  const bool has_statistics = call.key.find("batch_norm") != std::string::npos;
  std::vector<StandIn> inputs;
  for (const Operand& input : call.inputs) {
    if (has_statistics && input.tensor.dim() == 1 && !input.tensor.requires_grad()) {
      const Unobserved unobserved;
      inputs.emplace_back(KeptOperand::of(input.tensor.clone(), call.key, streams_.front()));
    } else if (input.value) {
      inputs.emplace_back(view_of(input, true));
    } else if (is_refilled(input.tensor)) {
      inputs.emplace_back(std::make_shared<KeptOperand>(input.tensor, call.key, streams_.front()));
    } else {
      inputs.emplace_back(KeptOperand::of(input.tensor, call.key, streams_.front()));
    }
  }
  const auto recipe = Recipe::of(call, std::move(inputs), device());
  for (const Output& output : call.run()) {
    output.value->recipe = recipe;
    output.value->stamp.emplace(output.tensor.storage());
    recipe->yields(output);
  }
}

}  // namespace memplan::tape
