#pragma once

#include <cstdint>
#include <deque>

#include "core/bytes.h"

namespace memplan {

using Address = std::int64_t;

// The CUDA driver as an allocator sees it: so much memory, at addresses of the driver's choice.
struct Driver {
  Bytes capacity = kUnlimited;  // the card's memory, less the context
  // Real addresses mostly descend. Their order matters only for TieBreak::kLowestAddress.
  bool ascending = false;
  // The addresses of a real run's segments, used first and in order.
  std::deque<Address> recorded{};
  Address frontier = 4 * kUnlimited;

  Address place(Bytes bytes) {
    if (!recorded.empty()) {
      const Address address = recorded.front();
      recorded.pop_front();
      return address;
    }
    frontier += ascending ? bytes : -bytes;
    return ascending ? frontier - bytes : frontier;
  }
};

}  // namespace memplan
