// Sorts allocations into categories, and says what is alive at one event, such as the peak.
#pragma once

#include <array>
#include <vector>

#include "memory/replay.h"

namespace memplan {

// Each allocation's category. One that the tracer did not label is judged by its lifetime:
//   - "other" if it outlives two step ends, or predates the first forward pass and outlives one;
//   - an activation if it is made outside the backward pass and the optimizer, and is still alive
//     when a backward op next allocates;
//   - a temporary otherwise.
std::vector<Category> categorize(const Trace& trace);

struct LiveBlock {
  AllocationId allocation = 0;
  Bytes size = 0;
  Category category = Category::kTemporary;
};

// What is alive just after one event.
struct Breakdown {
  std::size_t event = 0;
  std::array<Bytes, kCategoryCount> bytes{};  // sums to the allocated bytes at that point
  std::vector<LiveBlock> largest;             // largest first
};

Breakdown break_down(const Trace& trace, const ReplayOptions& options, std::size_t event,
                     std::size_t largest_count);

// The step, counted from 1, during which an event happens.
std::int64_t step_of(const Trace& trace, std::size_t event);

}  // namespace memplan
