#include "memory/segment_map.h"

#include <iterator>

namespace memplan {

const SegmentChange* SegmentMap::find(Address address) const {
  const auto after = segments_.upper_bound(address);
  if (after == segments_.begin()) return nullptr;
  const SegmentChange& segment = std::prev(after)->second;
  return address < segment.address + segment.bytes ? &segment : nullptr;
}

void SegmentMap::cut_out(Address begin, Address end) {
  const SegmentChange* first = find(begin);
  auto at = segments_.lower_bound(first != nullptr ? first->address : begin);
  while (at != segments_.end() && at->first < end) {
    SegmentChange rest = at->second;
    const Address top = rest.address + rest.bytes;
    if (rest.address < begin) {
      (at++)->second.bytes = begin - rest.address;
    } else {
      at = segments_.erase(at);
    }
    if (top > end) {
      rest.address = end;
      rest.bytes = top - end;
      segments_.emplace(end, rest);
    }
  }
}

void SegmentMap::apply(const SegmentChange& change) {
  const Address end = change.address + change.bytes;
  cut_out(change.address, end);
  if (change.released) return;
  SegmentChange joined = change;
  for (const Address beside : {change.address - 1, end}) {
    const SegmentChange* other = find(beside);
    if (other == nullptr || !change.expandable || !other->expandable ||
        other->stream != change.stream || joined.bytes + other->bytes > kMaxAllocation) {
      continue;
    }
    joined.address = std::min(joined.address, other->address);
    joined.bytes += other->bytes;
    joined.small = other->small;
    joined.pool = other->pool;
    segments_.erase(Address{other->address});
  }
  segments_.emplace(joined.address, joined);
}

}  // namespace memplan
