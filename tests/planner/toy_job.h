// A small training job for the planner's tests: its trace and its survey, written out by hand.
#pragma once

#include <optional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "core/survey.h"
#include "planner/single_gpu/step.h"
#include "tests/trace_builder.h"

namespace memplan::planner {

// Round rates, and the reference host, so that expected times are easy to work out.
inline GpuProfile toy_gpu() {
  GpuProfile gpu;
  gpu.memory_gb_per_second = 1000;
  gpu.to_device_gb_per_second = 20;
  gpu.to_host_gb_per_second = 10;
  gpu.both_ways_gb_per_second = 25;
  gpu.host_giga_updates_per_second = 2;
  gpu.host_microseconds_per_op = kReferenceMicrosecondsPerOp;
  return gpu;
}

// A layer is one section, with one weight and three ops:
//   input -(up)-> wide -(gelu)-> activated -(down)-> output
// It saves `input`, `wide` and `activated`. The last two are four times as large as the first. Its
// backward pass takes as long as four products, and its update as half of one.
struct ToyLayer {
  Bytes weight = 16 * kMiB;
  Bytes input = 8 * kMiB;
  std::int64_t product_nanoseconds = 1'000'000;
  std::int64_t gelu_nanoseconds = 50'000;
  bool can_repeat_up = true;
  bool can_repeat_gelu = true;
};

struct ToyScript {
  std::vector<ToyLayer> layers = std::vector<ToyLayer>(4);
  int steps = 2;
  int micro_batches = 1;
  bool clips_gradients = false;
  bool averages_weights = false;
};

// As in a real survey, saved tensors are freed in the forward pass and allocated again when the
// backward pass asks for them. The optimizer's state is twice as large as the weights.
class ToyJob {
 public:
  explicit ToyJob(ToyScript script = {}) : script_(std::move(script)) {
    survey.updates_separately = survey.steady_schedule = survey.can_fuse = true;
    for (const ToyLayer& layer : script_.layers) {
      SurveyParameter& parameter = survey.parameters.emplace_back();
      parameter.name = "weight" + std::to_string(survey.parameters.size() - 1);
      parameter.allocation = builder_.allocate({.bytes = layer.weight}, Phase::kSetup);
      parameter.bytes = layer.weight;
      parameter.elements = layer.weight / 4;
      parameter.pageable = true;
    }
    for (int step = 0; step < script_.steps; ++step) train();
    validate(trace());
    timeline_.emplace(trace());
  }
  // The timeline points at the trace.
  ToyJob(const ToyJob&) = delete;
  ToyJob& operator=(const ToyJob&) = delete;

  [[nodiscard]] const Trace& trace() const { return builder_.trace; }
  [[nodiscard]] Step step() const { return heaviest_step(*timeline_, survey, gpu); }

  Survey survey;
  GpuProfile gpu = toy_gpu();

 private:
  [[nodiscard]] std::int64_t now() const { return std::ssize(trace().events); }
  [[nodiscard]] AllocationId weight(std::size_t layer) const {
    return static_cast<AllocationId>(survey.parameters[layer].allocation);
  }

  void train() {
    gradients_.assign(script_.layers.size(), std::nullopt);
    for (int pass = 0; pass < script_.micro_batches; ++pass) {
      forward();
      backward();
    }
    for (std::size_t i = 0; i < gradients_.size(); ++i) {
      if (script_.clips_gradients) touch(*gradients_[i]);
    }
    for (std::size_t i = 0; i < gradients_.size(); ++i) {
      const ToyLayer& layer = script_.layers[i];
      builder_.run(Phase::kOptimizer, layer.product_nanoseconds / 2, {weight(i), *gradients_[i]});
      std::vector<std::int64_t>& state = survey.parameters[i].state;
      if (state.empty())
        state.push_back(builder_.allocate({.bytes = 2 * layer.weight}, Phase::kOptimizer));
      builder_.free(*gradients_[i]);
    }
    builder_.mark(EventKind::kStepEnd);
    for (std::size_t i = 0; i < gradients_.size(); ++i) {
      if (script_.averages_weights) touch(weight(i));
    }
  }

  // An op of the script's own.
  void touch(AllocationId operand) {
    builder_.run(Phase::kOther, 1000, {operand});
    builder_.free(builder_.allocate({.bytes = 4}));
  }

  void forward() {
    AllocationId hidden = builder_.allocate({.bytes = script_.layers[0].input}, Phase::kForward);
    for (std::size_t i = 0; i < script_.layers.size(); ++i) {
      const ToyLayer& layer = script_.layers[i];
      SectionRun& run = survey.runs.emplace_back();
      run.name = "layer" + std::to_string(i);
      run.begin = now();
      run.is_last = i + 1 == script_.layers.size();
      run.values.push_back({.key = "input", .allocation = hidden, .saved = true});
      const auto apply = [&](const char* op, const char* result, std::int64_t nanoseconds,
                             Bytes bytes, bool can_repeat) {
        const int index = static_cast<int>(run.ops.size());
        const std::int64_t kernel = std::ssize(trace().ops);
        builder_.run(Phase::kForward, nanoseconds, {hidden, weight(i)});
        builder_.free(std::exchange(hidden, builder_.allocate({.bytes = bytes}, Phase::kForward)));
        run.ops.push_back({op, {index}, -1, can_repeat, kernel, kernel + 1});
        run.values.push_back(
            {.key = result, .allocation = hidden, .producer = index, .saved = index < 2});
      };
      apply("up", "wide", layer.product_nanoseconds, 4 * layer.input, layer.can_repeat_up);
      apply("gelu", "activated", layer.gelu_nanoseconds, 4 * layer.input, layer.can_repeat_gelu);
      apply("down", "output", layer.product_nanoseconds,
            script_.layers[run.is_last ? i : i + 1].input, true);
      run.end = now();
    }
    builder_.free(hidden);
  }

  void backward() {
    const std::size_t first_run = survey.runs.size() - script_.layers.size();
    for (std::size_t i = script_.layers.size(); i-- > 0;) {
      const ToyLayer& layer = script_.layers[i];
      SectionRun& run = survey.runs[first_run + i];
      run.backward_begin = now();
      std::vector<AllocationId> unpacked;
      for (SurveyValue& value : run.values) {
        if (!value.saved) continue;
        value.unpacked_at = now();
        const Bytes bytes = trace().allocations[static_cast<std::size_t>(value.allocation)].bytes;
        unpacked.push_back(builder_.allocate({.bytes = bytes}, Phase::kBackward));
      }
      builder_.run(Phase::kBackward, 4 * layer.product_nanoseconds, {weight(i)});
      if (!gradients_[i])
        gradients_[i] = builder_.allocate({.bytes = layer.weight}, Phase::kBackward);
      survey.parameters[i].gradients.push_back({now(), *gradients_[i]});
      for (const AllocationId id : unpacked) builder_.free(id);
    }
  }

  ToyScript script_;
  TraceBuilder builder_;
  std::optional<Timeline> timeline_;
  std::vector<std::optional<AllocationId>> gradients_;
};

inline ToyScript random_toy_script(std::uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto up_to = [&](std::uint64_t most) {
    return static_cast<std::int64_t>(1 + random() % most);
  };
  ToyScript script;
  script.layers.resize(2 + random() % 4);
  for (ToyLayer& layer : script.layers) {
    layer = {.weight = up_to(64) * kMiB,
             .input = up_to(16) * kMiB,
             .product_nanoseconds = up_to(40) * 100'000,
             .gelu_nanoseconds = up_to(20) * 10'000,
             .can_repeat_up = random() % 3 > 0,
             .can_repeat_gelu = random() % 3 > 0};
  }
  script.micro_batches = random() % 4 == 0 ? 2 : 1;
  script.clips_gradients = random() % 3 == 0;
  return script;
}

}  // namespace memplan::planner
