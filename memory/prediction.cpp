#include "memory/prediction.h"

#include <array>

namespace memplan {
namespace {

constexpr std::size_t kLargestCount = 10;

bool outcome_can_differ(const Trace& trace, const ReplayOptions& expected, bool fails,
                        Bytes context_margin) {
  // The model of cudaMallocAsync is an estimate, so allow for the worst error seen in it: 1/14.
  if (expected.config.backend == Backend::kCudaMallocAsync) {
    context_margin += expected.driver.capacity / 14;
  }
  ReplayOptions other_addresses = expected;
  other_addresses.driver.ascending = true;
  ReplayOptions opposite = expected;
  if (fails) {
    opposite.driver.capacity += context_margin;
  } else {
    opposite.driver.capacity -= context_margin;
    opposite.use_upper_bounds = true;
    opposite.config.stream_timing = StreamTiming::kAtNextSynchronize;
  }
  return replay(trace, opposite).failure().has_value() != fails ||
         replay(trace, other_addresses).failure().has_value() != fails;
}

}  // namespace

std::string_view verdict_name(Verdict verdict) {
  constexpr std::array kNames{"fits", "does_not_fit", "too_close"};
  return kNames.at(static_cast<std::size_t>(verdict));
}

ReplayOptions options_for(const AllocatorConfig& config, const Limits& limits) {
  ReplayOptions options{.config = config, .cap = limits.budget};
  options.driver.capacity = limits.total - limits.context;
  if (config.memory_fraction < 1) {
    options.cap = std::min(options.cap, static_cast<Bytes>(config.memory_fraction *
                                                           static_cast<double>(limits.total)));
  }
  return options;
}

Prediction predict(const Trace& trace, const AllocatorConfig& config, const Limits& limits) {
  ReplayOptions options = options_for(config, limits);
  Replay run = replay(trace, options);

  Prediction prediction;
  prediction.limit = run.limit();
  prediction.stats = run.stats();
  prediction.failure = run.failure();
  prediction.workspaces_declined = run.workspaces_declined();
  const bool fails = prediction.failure.has_value();
  if (outcome_can_differ(trace, options, fails, limits.context_margin)) {
    prediction.verdict = Verdict::kTooClose;
  } else if (fails) {
    prediction.verdict = Verdict::kDoesNotFit;
  }

  if (fails) {
    options = {.config = config, .obey_script_cap = false};
    run = replay(trace, options);
  }
  prediction.whole_run = run.stats();
  prediction.peak_pinned = run.peak_pinned();
  prediction.peak = break_down(trace, options, run.peak_event(), kLargestCount);
  if (prediction.verdict != Verdict::kFits)
    prediction.needed = smallest_surviving_cap(trace, options);
  return prediction;
}

}  // namespace memplan
