#pragma once

#include <string>
#include <vector>

#include "memory/replay.h"

namespace memplan {

// How a trace fares under one allocator.
struct WhatIf {
  std::string settings;  // in PyTorch's syntax, or "compacting"
  bool is_current = false;
  Bytes peak_reserved = 0;  // with no limit
  Bytes needed = 0;         // the smallest cap that it survives
  bool survives = false;    // the run's own limit
  bool advised = false;
};

// The current settings first, then the useful others. At most one is advised. It is off now, needs
// less, and either saves the run or gains 5%. Of several that fit, it is the one that reserves
// least, since that one empties its cache least often.
std::vector<WhatIf> what_ifs(const Trace& trace, const ReplayOptions& current,
                             const std::string& settings);

// The most that is ever alive, in 512-byte blocks: what an allocator with no waste would need.
// Optional workspaces are left out.
Bytes lower_bound(const Trace& trace);

// A cap that the trace survives, `step` above one that it does not. Survival is not monotonic in
// the cap, so a few higher caps may still fail.
Bytes smallest_surviving_cap(const Trace& trace, ReplayOptions options, Bytes step = 2 * kMiB);

}  // namespace memplan
