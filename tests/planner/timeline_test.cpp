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
  const double launch = 2 * host_seconds_of(builder.trace).at(0);
  EXPECT_DOUBLE_EQ(timeline.host_seconds(0, 4), 2 * launch);
  EXPECT_DOUBLE_EQ(timeline.seconds_between(0, 2), launch + 1e-6);
  EXPECT_DOUBLE_EQ(timeline.seconds_between(0, 4), 2 * launch + 500e-6);
  EXPECT_EQ(timeline.seconds_between(4, 0), 0);
}

TEST(Timeline, TheHostRunsAheadOfALongKernelUnlessItWaitsForIt) {
  for (const bool waits : {false, true}) {
    TraceBuilder builder;
    builder.run(Phase::kForward, 10'000'000);
    builder.mark(waits ? EventKind::kSynchronize : EventKind::kEmptyCache);
    for (int op = 0; op < 100; ++op) builder.run(Phase::kForward, 1);
    builder.mark(EventKind::kStepEnd);
    const double launch = host_seconds_of(builder.trace).at(0);
    EXPECT_NEAR(Timeline(builder.trace).step_seconds().at(0), 10e-3 + launch * (waits ? 101 : 1),
                1e-6);
  }
}

TEST(Timeline, TheFirstStepCountsOnlyIfItIsAlone) {
  TraceBuilder builder;
  EXPECT_TRUE(Timeline(builder.trace).step_seconds().empty());
  const auto after_a_step_of = [&](std::int64_t seconds) {
    builder.run(Phase::kForward, seconds * 1'000'000'000);
    builder.mark(EventKind::kStepEnd);
    return Timeline(builder.trace, 0).step_seconds();
  };
  EXPECT_EQ(after_a_step_of(8), std::vector{8.0});
  EXPECT_EQ(after_a_step_of(2), std::vector{2.0});
  EXPECT_EQ(after_a_step_of(4), (std::vector{2.0, 4.0}));
  EXPECT_EQ(Timeline(builder.trace).step_bounds(), (std::vector<std::int64_t>{0, 1, 2, 3}));
}

TEST(Stretch, EndsWhereItsLaunchesAndWaitsWouldOneByOne) {
  std::mt19937_64 random(0);
  std::uniform_real_distribution<double> seconds(0, 1);
  for (int round = 0; round < 200; ++round) {
    const Clocks start{5 * seconds(random), 5 * seconds(random)};
    Clocks stepped = start;
    Stretch stretch;
    double host_work = 0;
    for (auto left = random() % 12; left > 0; --left) {
      const double host = seconds(random);
      const double device = seconds(random);
      stepped.launch(host, device);
      stretch.launch(host, device);
      host_work += host;
      if (random() % 5 > 0) continue;
      stepped.synchronize();
      stretch.synchronize();
    }
    EXPECT_NEAR(stretch.after(start).host, stepped.host, 1e-12);
    EXPECT_NEAR(stretch.after(start).device, stepped.device, 1e-12);
    EXPECT_EQ(stretch.host_seconds(), host_work);
  }
}

// The host's time for the last of these ops.
double host_seconds_of_last(std::initializer_list<const char*> ops, Phase phase = Phase::kForward) {
  TraceBuilder builder;
  for (const char* op : ops) {
    builder.run(phase, 1);
    builder.trace.sites.back().op = static_cast<TextId>(builder.trace.texts.size());
    builder.trace.texts.emplace_back(op);
  }
  return host_seconds_of(builder.trace).back();
}

TEST(HostTime, DependsOnTheKindOfOp) {
  const double plain = host_seconds_of_last({"aten::add"});
  EXPECT_GT(host_seconds_of_last({"aten::add"}, Phase::kRecompute), plain);
  for (const char* op :
       {"aten::cudnn_convolution", "aten::_grouped_mm", "triton::norm", "aten::_foreach_add_"})
    EXPECT_GT(host_seconds_of_last({op}), plain) << op;
  GpuProfile gpu;
  gpu.host_microseconds_per_op = 2 * kReferenceMicrosecondsPerOp;
  EXPECT_DOUBLE_EQ(host_slowness(gpu), 2);
}

TEST(HostTime, ABackwardPassStartsOnceHoweverOftenItRecomputes) {
  TraceBuilder builder;
  for (const Phase phase :
       {Phase::kForward, Phase::kBackward, Phase::kBackward, Phase::kRecompute, Phase::kBackward})
    builder.run(phase, 1);
  const std::vector<double> seconds = host_seconds_of(builder.trace);
  EXPECT_GT(seconds[1], 5 * seconds[2]);
  EXPECT_EQ(seconds[4], seconds[2]);
}

TEST(HostTime, EnteringCompiledCodeCostsMoreThanGoingOnInIt) {
  const double inside = host_seconds_of_last({"inductor::first", "inductor::second"});
  EXPECT_EQ(host_seconds_of_last({"aten::mm.out", "inductor::second"}), inside);
  EXPECT_GT(host_seconds_of_last({"aten::mm", "inductor::second"}), 5 * inside);
}

}  // namespace
}  // namespace memplan::planner
