#include "memory/growth.h"

#include <algorithm>
#include <vector>

namespace memplan {

std::optional<Growth> find_growth(const Trace& trace) {
  const std::int64_t steps =
      std::count_if(trace.events.begin(), trace.events.end(),
                    [](const Event& event) { return event.kind == EventKind::kStepEnd; });
  const std::int64_t window = std::min<std::int64_t>(steps - 1, 3);
  if (window < 2) return std::nullopt;

  std::vector<Bytes> change_by_site(trace.sites.size());
  Bytes total = 0;
  Bytes this_step = 0;
  std::int64_t ended = 0;
  for (const Event& event : trace.events) {
    if (ended == steps) break;
    const bool in_window = ended >= steps - window;
    if (event.kind == EventKind::kStepEnd) {
      if (in_window && this_step <= 0) return std::nullopt;
      total += this_step;
      this_step = 0;
      ++ended;
    } else if (in_window && (event.kind == EventKind::kAlloc || event.kind == EventKind::kFree)) {
      const Allocation& allocation = trace.allocations[event.allocation];
      if (allocation.pinned) continue;
      // No block is smaller than 512 bytes, which is what a kept scalar really costs.
      const Bytes change =
          round_up(allocation.bytes, 512) * (event.kind == EventKind::kAlloc ? 1 : -1);
      this_step += change;
      change_by_site[allocation.site] += change;
    }
  }
  const auto worst = std::max_element(change_by_site.begin(), change_by_site.end());
  return Growth{total / window, static_cast<SiteId>(worst - change_by_site.begin())};
}

}  // namespace memplan
