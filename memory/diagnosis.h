// Explains an out-of-memory error: which lines of code hold the memory, and why the rest is
// unusable.
#pragma once

#include <optional>
#include <vector>

#include "memory/address_map.h"

namespace memplan {

// The live blocks that one line of code allocated.
struct LineTotal {
  SiteId site = 0;  // of its largest block
  Bytes bytes = 0;
  std::int64_t blocks = 0;
};

// The state of an allocator's memory at one moment.
struct Diagnosis {
  Bytes reserved = 0;
  Bytes in_use = 0;
  Bytes largest_hole = 0;
  std::vector<LineTotal> lines;    // the lines that hold most, largest first
  std::vector<Segment> held_open;  // partly used segments, those with most free bytes first
};

Diagnosis diagnose(const Trace& trace, const Placement& placement, std::size_t event);

// The event at which a real run last ran out of memory, unless it survived that.
std::optional<std::size_t> recorded_failure(const Trace& trace);

}  // namespace memplan
