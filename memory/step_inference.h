#pragma once

#include <vector>

#include "memory/history.h"

namespace memplan {

struct StepMark {
  std::size_t entry = 0;  // it comes just before this one
  EventKind kind = EventKind::kStepEnd;
};

// A real run's history has no steps in it. A step is taken to end where a forward pass follows a
// backward one. After the last of those, each round of a loop is taken for an evaluation.
std::vector<StepMark> infer_steps(const Trace& trace, const std::vector<HistoryEntry>& entries);

// Labels as gradients what a backward pass leaves for the optimizer, and as its state what the
// optimizer leaves for the next step.
void infer_categories(Trace& trace);

}  // namespace memplan
