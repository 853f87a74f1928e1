#include "memory/what_if.h"

#include <algorithm>
#include <future>

namespace memplan {
namespace {

// For a trace with more events, the smallest cap is found to within 1% rather than 2 MiB, to save
// time.
constexpr std::size_t kLongTrace = 500'000;

ReplayOptions without_limits(const ReplayOptions& options) {
  ReplayOptions unlimited{.config = options.config, .obey_script_cap = false};
  unlimited.config.rejection_limit = kUnlimited;
  return unlimited;
}

Bytes bisect(const Trace& trace, ReplayOptions options, Bytes floor, Bytes peak, Bytes step) {
  const auto survives = [&](std::int64_t steps) {
    // A memory fraction does not limit what the stream-ordered pool reserves, so shrink the card
    // instead.
    const bool pooled = options.config.backend == Backend::kCudaMallocAsync;
    (pooled ? options.driver.capacity : options.cap) = steps * step;
    return !replay(trace, options).failure();
  };
  // Start a page below the floor. With expandable segments, PyTorch tests the cap against an
  // ordinary segment's size and then maps a larger page, so a run can survive a cap just under its
  // need.
  std::int64_t fails = std::max<Bytes>(0, floor - options.config.large_segment_size) / step - 1;
  std::int64_t passes = std::max(fails + 1, ceil_div(peak, step));
  for (std::int64_t stride = 1; passes < kUnlimited / step && !survives(passes); stride *= 2) {
    fails = passes;
    passes += stride;
  }
  while (passes - fails > 1) {
    const std::int64_t middle = fails + (passes - fails) / 2;
    (survives(middle) ? passes : fails) = middle;
  }
  return passes * step;
}

bool is_on_already(const AllocatorConfig& wanted, const AllocatorConfig& current) {
  return (wanted.expandable_segments && current.expandable_segments) ||
         (wanted.max_split_size != kUnlimited && wanted.max_split_size == current.max_split_size) ||
         (wanted.backend != Backend::kNative && wanted.backend == current.backend);
}

WhatIf try_out(const Trace& trace, const ReplayOptions& options, std::string settings,
               Bytes floor) {
  const Bytes peak = replay(trace, without_limits(options)).stats().reserved.peak;
  const Bytes step =
      trace.events.size() < kLongTrace ? 2 * kMiB : round_up(floor / 100 + 1, 2 * kMiB);
  WhatIf result{.settings = std::move(settings), .peak_reserved = peak};
  result.needed = bisect(trace, without_limits(options), floor, peak, step);
  const Replay run = replay(trace, options);
  const bool pooled = options.config.backend == Backend::kCudaMallocAsync;
  result.survives = !run.failure() && (!pooled || result.needed <= run.limit());
  return result;
}

}  // namespace

Bytes lower_bound(const Trace& trace) {
  Gauge live;
  for (const Event& event : trace.events) {
    if (event.kind != EventKind::kAlloc && event.kind != EventKind::kFree) continue;
    const Allocation& allocation = trace.allocations[event.allocation];
    if (allocation.pinned || allocation.optional) continue;
    live.add(round_up(allocation.bytes, 512) * (event.kind == EventKind::kAlloc ? 1 : -1));
  }
  return live.peak;
}

Bytes smallest_surviving_cap(const Trace& trace, ReplayOptions options, Bytes step) {
  options = without_limits(options);
  const Bytes peak = replay(trace, options).stats().reserved.peak;
  return bisect(trace, options, lower_bound(trace), peak, step);
}

std::vector<WhatIf> what_ifs(const Trace& trace, const ReplayOptions& current,
                             const std::string& settings) {
  const Bytes floor = lower_bound(trace);
  std::vector<std::future<WhatIf>> running;
  const auto start = [&](const ReplayOptions& options, std::string_view text) {
    running.push_back(std::async(try_out, std::cref(trace), options, std::string(text), floor));
  };
  start(current, settings);
  ReplayOptions other = current;
  for (const char* text : {"", "expandable_segments:True", "max_split_size_mb:128",
                           "max_split_size_mb:512", "backend:cudaMallocAsync"}) {
    other.config = parse_allocator_config(text, trace.torch);
    other.config.memory_fraction = current.config.memory_fraction;
    if (other.config != current.config && !is_on_already(other.config, current.config)) {
      start(other, text);
    }
  }
  other.config = {.backend = Backend::kCompacting};
  if (current.config.backend != Backend::kCompacting) start(other, kArenaSettings);

  std::vector<WhatIf> results(running.size());
  std::ranges::transform(running, results.begin(), [](auto& future) { return future.get(); });
  results.front().is_current = true;
  // The stream-ordered pool's model is an estimate, so it has to win by more than its error.
  const auto cost = [](const WhatIf& w) {
    const Bytes bytes = w.survives ? w.peak_reserved : w.needed;
    return std::pair(!w.survives, bytes + (w.settings.ends_with("Async") ? bytes / 14 : 0));
  };
  WhatIf& best = *std::ranges::min_element(results.begin() + 1, results.end() - 1, {}, cost);
  const auto [fails, bytes] = cost(results.front());
  best.advised =
      best.needed < results.front().needed && cost(best) < std::pair(fails, bytes - bytes / 20);
  return results;
}

}  // namespace memplan
