// Replays a trace under other allocator settings, to advise one and to find the least memory
// needed.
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
  bool survives = false;    // under the run's own limit
  bool advised = false;
};

// The results for the current settings, and then for the others that are worth trying. At most one
// is advised: it must need less memory than the current one, and either make a failing run fit or
// gain 5%. Of several that fit, the one that reserves least is advised, since it empties its cache
// least often.
std::vector<WhatIf> what_ifs(const Trace& trace, const ReplayOptions& current,
                             const std::string& settings);

// The peak of live bytes, with each request rounded up to 512: what an allocator with no waste
// would need. Optional workspaces are left out.
Bytes lower_bound(const Trace& trace);

// A cap that the trace survives, though it fails with `step` bytes less. Survival is not monotonic
// in the cap, so a few higher caps may still fail.
Bytes smallest_surviving_cap(const Trace& trace, ReplayOptions options, Bytes step = 2 * kMiB);

}  // namespace memplan
