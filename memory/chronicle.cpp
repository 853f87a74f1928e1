#include "memory/chronicle.h"

#include "memory/breakdown.h"

namespace memplan {

Chronicle chronicle(const Trace& trace, const ReplayOptions& options) {
  const std::vector<Category> categories = categorize(trace);
  Chronicle told{std::vector<Chronicle::Life>(trace.allocations.size()), {{0, 0}}};
  Replay run(trace, options);
  for (std::int64_t i = 0; const Event& event : trace.events) {
    run.advance(trace, static_cast<std::size_t>(i) + 1);
    if (event.kind == EventKind::kAlloc) {
      told.lives[event.allocation] = {i, std::ssize(trace.events), run.block_size(event.allocation),
                                      categories[event.allocation]};
    } else if (event.kind == EventKind::kFree || event.kind == EventKind::kFreeRequested) {
      told.lives[event.allocation].end = std::min(told.lives[event.allocation].end, i);
    }
    if (run.stats().reserved.current != told.reserved.back().second)
      told.reserved.emplace_back(i, run.stats().reserved.current);
    ++i;
  }
  return told;
}

}  // namespace memplan
