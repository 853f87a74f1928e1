#include "core/repetition.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <utility>

namespace memplan {
namespace {

// Each step frees the gradients of the one before and makes its own among temporaries. The first
// also makes state, and the second a cache.
Trace training(std::uint64_t seed, int steps) {
  Trace trace;
  const auto allocate = [&](Bytes bytes) {
    const auto id = static_cast<AllocationId>(trace.allocations.size());
    trace.allocations.push_back({.bytes = bytes, .upper_bytes = bytes});
    trace.events.push_back({.kind = EventKind::kAlloc, .allocation = id});
    return id;
  };
  const auto free = [&](AllocationId id) {
    trace.events.push_back({.kind = EventKind::kFree, .allocation = id});
  };
  const AllocationId weight = allocate(7);
  std::vector<AllocationId> gradients;
  for (int step = 0; step < steps; ++step) {
    std::mt19937_64 random(seed);
    std::ranges::for_each(std::exchange(gradients, {}), free);
    if (step == 1) allocate(1000);
    for (int op = 0; op < 20; ++op) {
      trace.operands.push_back(gradients.empty() ? weight : gradients.back());
      trace.ops.push_back({.event = trace.events.size(),
                           .operands_end = static_cast<std::uint32_t>(trace.operands.size())});
      const AllocationId made = allocate(static_cast<Bytes>(1 + random() % 4));
      random() % 2 == 0 ? free(made) : gradients.push_back(made);
    }
    if (step == 0) allocate(2);
    trace.events.push_back({.kind = EventKind::kStepEnd});
  }
  std::ranges::for_each(gradients, free);
  return trace;
}

TEST(Repetition, GivesWhatTracingMoreStepsWould) {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    const Trace repeated = with_last_step_repeated(training(seed, 2), 3);
    validate(repeated);
    EXPECT_EQ(repeated, training(seed, 5)) << seed;
  }
}

TEST(Repetition, LeavesASingleStepAlone) {
  EXPECT_EQ(with_last_step_repeated(training(0, 1), 3), training(0, 1));
}

}  // namespace
}  // namespace memplan
