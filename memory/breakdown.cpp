#include "memory/breakdown.h"

#include <algorithm>

namespace memplan {

std::vector<Category> categorize(const Trace& trace) {
  struct Birth {
    std::int64_t steps = 0;
    std::int64_t backward_allocations = 0;
    bool settled = false;
  };
  std::vector<Category> categories(trace.allocations.size());
  std::vector<Birth> births(trace.allocations.size());
  Birth now;

  const auto settle = [&](AllocationId id) {
    const Allocation& allocation = trace.allocations[id];
    const Phase phase = trace.sites[allocation.site].phase;
    const bool met_backward = now.backward_allocations > births[id].backward_allocations;
    births[id].settled = true;
    if (allocation.category != Category::kTemporary) {
      categories[id] = allocation.category;
    } else if (now.steps - births[id].steps >= (phase == Phase::kSetup ? 1 : 2)) {
      categories[id] = Category::kOther;
    } else if (met_backward && phase != Phase::kBackward && phase != Phase::kOptimizer) {
      categories[id] = Category::kActivation;
    }
  };

  for (const Event& event : trace.events) {
    if (event.kind == EventKind::kAlloc) {
      if (trace.sites[event.site].phase == Phase::kBackward) ++now.backward_allocations;
      births[event.allocation] = now;
    } else if (event.kind == EventKind::kFree) {
      settle(event.allocation);
    } else if (event.kind == EventKind::kStepEnd) {
      ++now.steps;
    }
  }
  for (AllocationId id = 0; id < births.size(); ++id) {
    if (!births[id].settled) settle(id);
  }
  return categories;
}

Breakdown break_down(const Trace& trace, const ReplayOptions& options, std::size_t event,
                     std::size_t largest_count) {
  Replay run(trace, options);
  run.advance(trace, std::min(event + 1, trace.events.size()));
  const std::vector<Category> categories = categorize(trace);
  Breakdown breakdown;
  breakdown.event = event;
  for (AllocationId id = 0; id < trace.allocations.size(); ++id) {
    const Bytes size = run.block_size(id);
    if (size == 0) continue;
    breakdown.bytes.at(static_cast<std::size_t>(categories[id])) += size;
    breakdown.largest.push_back({id, size, categories[id]});
  }
  std::stable_sort(breakdown.largest.begin(), breakdown.largest.end(),
                   [](const LiveBlock& a, const LiveBlock& b) { return a.size > b.size; });
  breakdown.largest.resize(std::min(largest_count, breakdown.largest.size()));
  return breakdown;
}

std::int64_t step_of(const Trace& trace, std::size_t event) {
  const auto end = trace.events.begin() + static_cast<std::ptrdiff_t>(event);
  return 1 + std::count_if(trace.events.begin(), end,
                           [](const Event& e) { return e.kind == EventKind::kStepEnd; });
}

}  // namespace memplan
