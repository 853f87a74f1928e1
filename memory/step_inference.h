// Infers steps and categories for a real run, whose history records neither.
#pragma once

#include <vector>

#include "memory/history.h"

namespace memplan {

struct StepMark {
  std::size_t entry = 0;  // the mark comes just before this entry of the history
  EventKind kind = EventKind::kStepEnd;
};

// A step is taken to end where a forward pass follows a backward pass. After the last such step,
// each round of a loop is taken for a batch of an evaluation. If nothing trains, each round is a
// step.
std::vector<StepMark> infer_steps(const Trace& trace, const std::vector<HistoryEntry>& entries);

// Labels what a backward pass leaves for the optimizer as gradients, and what the optimizer leaves
// for the next step as optimizer state.
void infer_categories(Trace& trace);

}  // namespace memplan
