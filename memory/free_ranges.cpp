#include "memory/free_ranges.h"

namespace memplan {

void FreeRanges::add(Address address, Bytes size) {
  if (size == 0) return;
  const Range* above = by_address_.at(by_address_.lower_bound({address, 0}));
  if (above != nullptr && above->first == address + size) {
    size += above->second;
    erase(*above);
  }
  const Bytes below = take_before(address);
  insert({address - below, size + below});
}

std::optional<Address> FreeRanges::take(Bytes size) {
  const auto* best = by_size_.at(by_size_.lower_bound({size, 0}));
  if (best == nullptr) return std::nullopt;
  const auto [room, address] = *best;
  erase({address, room});
  if (room > size) insert({address + size, room - size});
  return address;
}

void FreeRanges::take_at(Address address, Bytes size) {
  const auto [first, room] = *by_address_.before(by_address_.lower_bound({address + 1, 0}));
  erase({first, room});
  if (address > first) insert({first, address - first});
  if (first + room > address + size) insert({address + size, first + room - address - size});
}

std::vector<FreeRanges::Range> FreeRanges::smallest_first() const {
  std::vector<Range> found = by_size_.items();
  for (Range& range : found) std::swap(range.first, range.second);
  return found;
}

Bytes FreeRanges::take_before(Address end) {
  const Range* below = by_address_.before(by_address_.lower_bound({end, 0}));
  if (below == nullptr || below->first + below->second != end) return 0;
  const Range range = *below;
  erase(range);
  return range.second;
}

void FreeRanges::insert(Range range) {
  by_address_.insert(range);
  by_size_.insert({range.second, range.first});
}

void FreeRanges::erase(Range range) {
  by_address_.erase(range);
  by_size_.erase(std::pair(range.second, range.first));
}

}  // namespace memplan
