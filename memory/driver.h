// A model of the CUDA driver as an allocator sees it: a capacity, and a choice of addresses.
#pragma once

#include <deque>
#include <utility>

#include "core/trace.h"

namespace memplan {

struct Driver {
  Bytes capacity = kUnlimited;  // the card's memory, less the context
  // The real driver mostly gives each segment a lower address than the last. The order matters only
  // under TieBreak::kLowestAddress.
  bool ascending = false;
  // The addresses and sizes of a real run's segments, used while the model asks for the same sizes.
  // A size of 0 is unknown.
  std::deque<std::pair<Address, Bytes>> recorded{};
  // Addresses stay below 2^53, which JavaScript's numbers hold exactly.
  static constexpr Address kMiddle = Address{1} << 52;
  Address frontier = kMiddle;

  Address place(Bytes bytes) {
    if (!recorded.empty() && (recorded.front().second == bytes || recorded.front().second == 0)) {
      const Address address = recorded.front().first;
      recorded.pop_front();
      return address;
    }
    recorded.clear();
    // Only an endless run of huge segments gets this far, and then order no longer matters.
    if (frontier <= bytes || frontier + bytes >= 2 * kMiddle) frontier = kMiddle;
    frontier += ascending ? bytes : -bytes;
    return ascending ? frontier - bytes : frontier;
  }
};

}  // namespace memplan
