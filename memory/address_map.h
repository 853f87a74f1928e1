// The address map: where an allocator's segments, and the live blocks in them, lie at one moment.
#pragma once

#include <vector>

#include "core/trace.h"

namespace memplan {

struct PlacedBlock {
  AllocationId allocation = 0;
  Address address = 0;
  Bytes size = 0;  // the request, rounded to 512 bytes
};

struct Segment {
  SegmentChange extent;
  std::vector<PlacedBlock> blocks;  // in order of address

  [[nodiscard]] Bytes free_bytes() const;
  [[nodiscard]] Bytes largest_hole() const;
};

// What an allocator holds at one moment.
struct AddressMap {
  std::vector<Segment> segments;  // in order of address
  std::vector<PlacedBlock> live;  // every live block, including any that lies in no known segment
  Bytes reserved = 0;
  Bytes in_use = 0;
};

// The map just before `event`, including the segments that were taken or released for it.
AddressMap address_map_at(const Trace& trace, const Placement& placement, std::size_t event);

}  // namespace memplan
