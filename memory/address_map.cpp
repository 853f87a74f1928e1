#include "memory/address_map.h"

#include <algorithm>

#include "memory/segment_map.h"

namespace memplan {

Bytes Segment::free_bytes() const {
  Bytes left = extent.bytes;
  for (const PlacedBlock& block : blocks) left -= block.size;
  return left;
}

Bytes Segment::largest_hole() const {
  Bytes largest = 0;
  Address end = extent.address;
  for (const PlacedBlock& block : blocks) {
    largest = std::max(largest, block.address - end);
    end = block.address + block.size;
  }
  return std::max(largest, extent.address + extent.bytes - end);
}

AddressMap address_map_at(const Trace& trace, const Placement& placement, std::size_t event) {
  std::vector<bool> alive(trace.allocations.size());
  for (std::size_t i = 0; i < std::min(event, trace.events.size()); ++i) {
    const Event& happened = trace.events[i];
    if (happened.kind == EventKind::kAlloc || happened.kind == EventKind::kFree) {
      alive[happened.allocation] = happened.kind == EventKind::kAlloc;
    }
  }
  AddressMap map;
  for (AllocationId id = 0; id < alive.size(); ++id) {
    const Allocation& allocation = trace.allocations[id];
    if (!alive[id] || allocation.pinned || allocation.bytes == 0) continue;
    const Address address = id < placement.addresses.size() ? placement.addresses[id] : 0;
    map.in_use += map.live.emplace_back(id, address, round_up(allocation.bytes, 512)).size;
  }
  std::ranges::sort(map.live, {}, &PlacedBlock::address);

  SegmentMap held;
  for (const SegmentChange& change : placement.segments) {
    if (change.event <= event) held.apply(change);
  }
  auto block = map.live.begin();
  for (const auto& [address, extent] : held.segments()) {
    Segment& segment = map.segments.emplace_back(extent, std::vector<PlacedBlock>{});
    map.reserved += extent.bytes;
    const Address top = address + extent.bytes;
    for (Address end = address; block != map.live.end() && block->address < top; ++block) {
      if (block->address < end || block->address + block->size > top) continue;
      end = block->address + block->size;
      segment.blocks.push_back(*block);
    }
  }
  return map;
}

}  // namespace memplan
