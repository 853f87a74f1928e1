#include "memory/step_inference.h"

#include <algorithm>
#include <map>

namespace memplan {
namespace {

constexpr std::size_t kFewestRounds = 4;

// The entries at which each round of a loop begins. Of the lines that the loop comes back to and is
// still running near the end, the one that it reaches least often marks the rounds.
std::vector<std::size_t> rounds_from(std::size_t first, const std::vector<HistoryEntry>& entries) {
  std::map<TextId, std::vector<std::size_t>> arrivals;
  TextId line = 0;
  for (std::size_t i = first; i < entries.size(); ++i) {
    const HistoryEntry& entry = entries[i];
    if (entry.action != Action::kAlloc || entry.loop_line == 0 || entry.loop_line == line) continue;
    line = entry.loop_line;
    arrivals[line].push_back(i);
  }
  std::vector<std::size_t> rounds;
  for (const auto& [text, at] : arrivals) {
    if (at.size() < kFewestRounds || entries.size() - at.back() > (at.back() - at.front()))
      continue;
    if (rounds.empty() || at.size() < rounds.size()) rounds = at;
  }
  return rounds;
}

}  // namespace

std::vector<StepMark> infer_steps(const Trace& trace, const std::vector<HistoryEntry>& entries) {
  const auto allocates_in = [&](const HistoryEntry& entry, Phase phase) {
    return entry.action == Action::kAlloc && trace.sites[entry.site].phase == phase;
  };
  const auto has = [&](Phase phase) {
    return std::ranges::any_of(entries, [&](const auto& e) { return allocates_in(e, phase); });
  };
  // A fused optimizer allocates only in its first step, so the backward pass is the surer sign.
  const Phase last = has(Phase::kBackward) ? Phase::kBackward : Phase::kOptimizer;
  std::vector<StepMark> marks;
  bool trained = false;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (allocates_in(entries[i], last)) trained = true;
    if (trained && allocates_in(entries[i], Phase::kForward)) {
      marks.push_back({i});
      trained = false;
    }
  }
  if (trained && entries.back().action != Action::kOutOfMemory) marks.push_back({entries.size()});

  const bool trains = !marks.empty();
  for (const std::size_t entry : rounds_from(trains ? marks.back().entry : 0, entries)) {
    marks.push_back({entry, trains ? EventKind::kEvaluationEnd : EventKind::kStepEnd});
  }
  return marks;
}

void infer_categories(Trace& trace) {
  // For each allocation, how many updates had begun and how many steps had ended when it was made.
  std::vector<std::pair<std::int64_t, std::int64_t>> births(trace.allocations.size());
  std::vector<bool> freed(births.size());
  std::pair<std::int64_t, std::int64_t> now;
  const auto settle = [&](AllocationId id) {
    Allocation& allocation = trace.allocations[id];
    const Phase phase = trace.sites[allocation.site].phase;
    if (phase == Phase::kBackward && now > births[id]) allocation.category = Category::kGradient;
    if (phase == Phase::kOptimizer && now.second > births[id].second) {
      allocation.category = Category::kOptimizerState;
    }
  };
  for (const Event& event : trace.events) {
    if (event.kind == EventKind::kAlloc) {
      if (trace.sites[event.site].phase == Phase::kOptimizer) ++now.first;
      births[event.allocation] = now;
    } else if (event.kind == EventKind::kFree) {
      settle(event.allocation);
      freed[event.allocation] = true;
    } else if (event.kind == EventKind::kStepEnd) {
      ++now.second;
    }
  }
  for (AllocationId id = 0; id < births.size(); ++id) {
    if (!freed[id]) settle(id);
  }
}

}  // namespace memplan
