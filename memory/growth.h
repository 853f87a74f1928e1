#pragma once

#include <optional>

#include "memory/replay.h"

namespace memplan {

// Live memory that rises with every training step, or with every batch of an evaluation.
struct Growth {
  Bytes bytes_per_step = 0;
  SiteId site = 0;  // the place whose live bytes grew most
  bool in_evaluation = false;
  std::int64_t steps = 0;  // of that kind, in a row
  Bytes leaked = 0;        // over those of them in which it rose without a pause
  // The events of the last one.
  std::size_t begin = 0;
  std::size_t end = 0;
};

// Present if live bytes rose at each of the last three step ends (or two, in a trace of three
// steps), or at the last three batches of an evaluation. The one that leaked more is returned.
std::optional<Growth> find_growth(const Trace& trace, std::size_t end_event);

// The step or batch, counted from 1, in which the run fails if it goes on as its last one did.
// A near one is found by replay. A far one is extrapolated from the free memory, and may come
// sooner.
std::int64_t failing_step(const Trace& trace, const Growth& growth, const ReplayOptions& options);

}  // namespace memplan
