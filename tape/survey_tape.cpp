#include "tape/survey_tape.h"

#include <ATen/ops/empty.h>

#include <utility>

#include "tracer/device_memory.h"
#include "tracer/identities.h"
#include "tracer/known_values.h"
#include "tracer/recorder.h"

namespace memplan::tape {
namespace {

// The backward pass may depend on the values of integers and masks, which the tracer keeps up to
// this size.
constexpr std::size_t kLargestKnown = 16 * kMiB;
constexpr std::size_t kSmallestDropped = 16 * kKiB;

std::int64_t next_event() {
  return tracer::recorder().read([](const Trace& trace) { return std::ssize(trace.events); });
}

std::int64_t next_kernel() {
  return tracer::recorder().read([](const Trace& trace) { return std::ssize(trace.ops); });
}

}  // namespace

// A storage that is allocated afresh when it is first needed.
struct SurveyTape::Dropped {
  StorageGuard guard;
  std::size_t run;
  std::size_t value;
  std::int64_t elements;
  at::TensorOptions options;
  // Shared with the original storage, since autograd would see a later write to that.
  std::shared_ptr<Contents> contents;
  at::Tensor again{};

  [[nodiscard]] SurveyValue& noted(Runs& runs) const { return runs[run].values[value]; }

  c10::Storage storage(Runs& runs) {
    if (!again.defined()) {
      noted(runs).unpacked_at = next_event();
      const Unobserved unobserved;
      again = at::empty({elements}, options);
      tracer::forget(again);
      tracer::block_of(again).contents = contents;
    }
    return again.storage();
  }
};

SurveyTape::SurveyTape(c10::Device device, std::unordered_set<StorageId> persistent,
                       std::shared_ptr<Runs> runs)
    : Tape(device, std::move(persistent)), runs_(std::move(runs)) {}

void SurveyTape::begin_section(const std::string& name) {
  runs_->push_back({.name = name, .begin = next_event(), .ops{}, .values{}});
}

void SurveyTape::end_section(bool is_last) {
  runs_->back().end = next_event();
  runs_->back().is_last = is_last;
  if (is_last) dropped_.clear();
}

SurveyValue& SurveyTape::note(const Operand& operand, int producer) {
  const auto& [tensor, value] = operand;
  std::vector<SurveyValue>& values = runs_->back().values;
  if (value->index < 0) {
    const bool is_free =
        is_persistent(tensor) || dropped_.contains({id_of(tensor), value->version});
    value->index = static_cast<int>(values.size());
    values.push_back({value->key, is_free ? -1 : tracer::allocation_of(tensor), producer});
  }
  return values[static_cast<std::size_t>(value->index)];
}

// Null if the tensor has to be kept.
std::shared_ptr<SurveyTape::Dropped> SurveyTape::drop(const at::Tensor& tensor,
                                                      const std::string& key) {
  const std::shared_ptr<Value> value = value_of(tensor, key);
  if (!value) return nullptr;
  SurveyValue& noted = note({tensor, value});
  noted.saved = true;
  const std::pair identity(id_of(tensor), version_of(tensor));
  if (const auto found = dropped_.find(identity); found != dropped_.end()) {
    SurveyValue& first = found->second->noted(*runs_);
    first.escapes = first.escapes || &first != &noted;
    return found->second;
  }
  const bool is_dropout_mask =
      tensor.scalar_type() == c10::kBool && value->key.find("dropout") != std::string::npos;
  const bool is_index = !tensor.is_floating_point() && !is_dropout_mask;
  const std::size_t bytes = tensor.storage().nbytes();
  if (noted.allocation < 0 || bytes <= (is_index ? kLargestKnown : kSmallestDropped))
    return nullptr;
  return dropped_[identity] = std::make_shared<Dropped>(
             Dropped{value->guard, runs_->size() - 1, static_cast<std::size_t>(value->index),
                     static_cast<std::int64_t>(bytes / tensor.itemsize()), tensor.options(),
                     tracer::contents_of(tensor)});
}

Saved SurveyTape::save(const std::shared_ptr<Kept>& kept, const std::string& key) {
  const auto reach = [runs = runs_, index = runs_->size() - 1]() -> Runs& {
    if (SectionRun& run = (*runs)[index]; run.backward_begin < 0) run.backward_begin = next_event();
    return *runs;
  };
  if (auto dropped = drop(kept->get(), key)) {
    return {[reach, dropped, geometry = Geometry(kept->get())] {
      return geometry.over(dropped->storage(reach()));
    }};
  }
  return {[reach, kept] {
    reach();
    return kept->get();
  }};
}

void SurveyTape::run(const Call& call) {
  SurveyOp op{.key = call.key, .inputs{}, .recomputable = call.can_repeat};
  for (const Operand& input : call.inputs) {
    if (!input.value) continue;
    note(input).overwritten |= input.value == call.target;
    op.inputs.push_back(input.value->index);
  }
  op.target = call.target ? call.target->index : -1;
  op.first_kernel = next_kernel();
  for (const Output& output : call.run()) note(output, static_cast<int>(runs_->back().ops.size()));
  op.end_kernel = next_kernel();
  runs_->back().ops.push_back(std::move(op));
}

}  // namespace memplan::tape
