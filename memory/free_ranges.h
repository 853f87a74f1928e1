// A set of free ranges of addresses, for the allocators that need no record for each block.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "core/trace.h"
#include "memory/sorted_set.h"

namespace memplan {

// Neighbouring ranges merge. A request takes the low end of the smallest range that fits it.
class FreeRanges {
 public:
  using Range = std::pair<Address, Bytes>;

  void add(Address address, Bytes size);
  std::optional<Address> take(Bytes size);
  // Takes exactly these bytes, which must be free.
  void take_at(Address address, Bytes size);
  // Removes the range that ends at `end`, and returns its size; 0 if there is none.
  Bytes take_before(Address end);
  // In order of address.
  [[nodiscard]] std::vector<Range> ranges() const { return by_address_.items(); }
  [[nodiscard]] std::vector<Range> smallest_first() const;
  [[nodiscard]] bool empty() const { return by_address_.empty(); }

 private:
  void insert(Range range);
  void erase(Range range);

  SortedSet<Range> by_address_;
  SortedSet<std::pair<Bytes, Address>> by_size_;
};

}  // namespace memplan
