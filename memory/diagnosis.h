#pragma once

#include <optional>
#include <vector>

#include "memory/address_map.h"

namespace memplan {

struct LineTotal {
  SiteId site = 0;  // of its largest block
  Bytes bytes = 0;
  std::int64_t blocks = 0;
};

// Who holds an allocator's memory at one moment, and what keeps the free part from use.
struct Diagnosis {
  Bytes reserved = 0;
  Bytes in_use = 0;
  Bytes largest_hole = 0;
  std::vector<LineTotal> lines;    // those that hold most, first
  std::vector<Segment> held_open;  // partly used segments, those with most free bytes first
};

Diagnosis diagnose(const Trace& trace, const Placement& placement, std::size_t event);

// The event at which a real run last ran out of memory.
std::optional<std::size_t> recorded_failure(const Trace& trace);

}  // namespace memplan
