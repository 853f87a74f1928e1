#include "planner/timeline.h"

#include <gtest/gtest.h>

#include "tests/trace_builder.h"

namespace memplan::planner {
namespace {

TEST(Timeline, ALifeRunsFromAllocationToFreeAtTheRoundedUpperBound) {
  TraceBuilder builder;
  const AllocationId kept = builder.allocate({.bytes = 1});
  const AllocationId estimated = builder.allocate({.bytes = 100, .upper_bytes = 513});
  const AllocationId pinned = builder.allocate({.bytes = 4096, .pinned = true});
  builder.free(estimated);
  const Timeline timeline(builder.trace);
  const auto life = [&](AllocationId id) {
    const Hold hold = timeline.life_of(id);
    return std::vector{hold.begin, hold.end, hold.bytes};
  };
  EXPECT_EQ(life(kept), (std::vector<std::int64_t>{0, 4, 512}));
  EXPECT_EQ(life(estimated), (std::vector<std::int64_t>{1, 3, 1024}));
  EXPECT_EQ(life(pinned), (std::vector<std::int64_t>{2, 4, 0}));
}

TEST(Timeline, TheSlowerOfHostAndDeviceSetsThePace) {
  TraceBuilder builder;
  for (const std::int64_t nanoseconds : {1'000, 500'000}) {
    builder.run(Phase::kForward, nanoseconds);
    builder.free(builder.allocate({.bytes = 1}));
  }
  const Timeline timeline(builder.trace, 2);
  EXPECT_EQ(timeline.kernel_at(1), 1);
  EXPECT_EQ(timeline.kernel_at(2), 1);
  EXPECT_DOUBLE_EQ(timeline.device_seconds(0, 4), 501e-6);
  EXPECT_DOUBLE_EQ(timeline.host_seconds(0, 4), 80e-6);
  EXPECT_DOUBLE_EQ(timeline.seconds_between(0, 2), 40e-6);
  EXPECT_DOUBLE_EQ(timeline.seconds_between(2, 4), 500e-6);
  EXPECT_EQ(timeline.seconds_between(4, 0), 0);
}

TEST(Timeline, TheFirstStepCountsOnlyIfItIsAlone) {
  TraceBuilder builder;
  EXPECT_EQ(Timeline(builder.trace).seconds_per_step(), 0);
  const auto after_a_step_of = [&](std::int64_t milliseconds) {
    builder.run(Phase::kForward, milliseconds * 1'000'000);
    builder.mark(EventKind::kStepEnd);
    return Timeline(builder.trace).seconds_per_step();
  };
  EXPECT_DOUBLE_EQ(after_a_step_of(9), 9e-3);
  EXPECT_DOUBLE_EQ(after_a_step_of(2), 2e-3);
  EXPECT_DOUBLE_EQ(after_a_step_of(4), 3e-3);
  EXPECT_EQ(Timeline(builder.trace).step_bounds(), (std::vector<std::int64_t>{0, 1, 2, 3}));
}

TEST(HostTime, DependsOnTheKindOfOp) {
  const auto seconds = [](Phase phase, std::int64_t nanoseconds, std::int64_t flops) {
    TraceBuilder builder;
    builder.run(phase, nanoseconds,
                {builder.allocate({.bytes = 1}), builder.allocate({.bytes = 1})}, flops);
    return host_seconds_of(builder.trace, 0);
  };
  EXPECT_EQ(seconds(Phase::kForward, 0, 0), 0);
  EXPECT_DOUBLE_EQ(seconds(Phase::kForward, 1, 0), 20e-6);
  EXPECT_DOUBLE_EQ(seconds(Phase::kBackward, 1, 1), 105e-6);
  EXPECT_DOUBLE_EQ(seconds(Phase::kRecompute, 1, 1), 145e-6);
  EXPECT_DOUBLE_EQ(seconds(Phase::kOptimizer, 1, 0), 105e-6);
  GpuProfile gpu;
  gpu.host_microseconds_per_op = 38.6;
  EXPECT_DOUBLE_EQ(host_slowness(gpu), 2);
}

}  // namespace
}  // namespace memplan::planner
