#include "planner/parallel/stage_model.h"

#include <gtest/gtest.h>

#include <random>
#include <utility>

#include "core/bytes.h"

namespace memplan::planner {
namespace {

constexpr Cluster kEightGpuNodes{
    .node_size = 8, .node_rate = 3e11, .network_rate = 5e10, .host_rate = 5e10};

// Four equal layers, with no embedding and no head.
Variant four_layers() {
  const Part layer{.weights = 100e6,
                   .gradients = 100e6,
                   .saved = 400e6,
                   .temporary = 50e6,
                   .forward_seconds = 1e-3,
                   .backward_seconds = 2e-3,
                   .forward_reductions = 2,
                   .backward_reductions = 2,
                   .light_saving = 150e6,
                   .light_seconds = 1e-4};
  return {.hidden = 10e6, .embedding = {}, .layers = std::vector(4, layer), .head = {}};
}

StageChoice priced(Degrees degrees, StageChoice choice, Schedule schedule = {},
                   std::int64_t stage = 0, const Variant& variant = four_layers()) {
  const OptimizerCost adam{.state = 2, .temporary = 1, .seconds = 1e-11, .host_seconds = 1e-9};
  StageModel model(variant, adam, kEightGpuNodes, degrees);
  model.set_schedule(schedule);
  return model.price(stage, choice);
}

// What a rank reserves for so many live megabytes.
double reserved_for(double megabytes) { return megabytes * 1e6 * 1.04 + 200.0 * kMiB; }

TEST(StageModel, OneGpuPeaksAtTheStartOfTheBackwardPass) {
  const StageChoice plain = priced({}, {.end = 4});
  // Weights, state, saved tensors, a hidden state, and one layer's temporaries and gradients.
  EXPECT_DOUBLE_EQ(plain.peak, reserved_for(400 + 800 + 1600 + 10 + 50 + 100));
  EXPECT_DOUBLE_EQ(plain.seconds, 12e-3);
  EXPECT_DOUBLE_EQ(plain.step_seconds, 4e-3);
  EXPECT_EQ(plain.host, 0);
}

TEST(StageModel, EachMeasureTradesTimeForMemory) {
  const StageChoice lightened = priced({}, {.end = 4, .lightened = 4});
  // One layer at a time is whole again.
  EXPECT_DOUBLE_EQ(lightened.peak, reserved_for(1200 + 4 * 250 + 10 + 400 + 50 + 100));
  EXPECT_DOUBLE_EQ(lightened.seconds, 12.4e-3);

  const StageChoice recomputed = priced({}, {.end = 4, .recomputed = 4});
  // The peak moves to the end of the backward pass, where all the gradients exist.
  EXPECT_DOUBLE_EQ(recomputed.peak, reserved_for(1200 + 400 + 400 + 50));
  EXPECT_DOUBLE_EQ(recomputed.seconds, 16e-3);

  const StageChoice offloaded = priced({}, {.end = 4, .recomputed = 2, .offloaded = 2});
  EXPECT_DOUBLE_EQ(offloaded.peak, reserved_for(1200 + 800 + 10 + 400 + 50 + 100));
  EXPECT_DOUBLE_EQ(offloaded.host, 20e6);
  EXPECT_DOUBLE_EQ(offloaded.seconds, 14e-3 + 2 * 20e6 / 5e10);
}

TEST(StageModel, AnEarlierStageHoldsMoreMicroBatches) {
  const StageChoice first = priced({.pp = 2}, {.end = 2}, {.micro_batches = 4}, 0);
  const StageChoice last = priced({.pp = 2}, {.first = 2, .end = 4}, {.micro_batches = 4}, 1);
  // Weights, state, gradients, five buffers for the neighbour, and one layer's own.
  const double common = 200 + 400 + 200 + 50 + 150;
  EXPECT_DOUBLE_EQ(first.peak, reserved_for(common + 2 * 810));
  EXPECT_DOUBLE_EQ(last.peak, reserved_for(common + 810));
  EXPECT_DOUBLE_EQ(first.seconds, 6e-3 + 2 * (20e-6 + 10e6 / 3e11));
}

TEST(StageModel, TensorParallelismAddsItsAllReduces) {
  const double all_reduce = 2 * (20e-6 + 1e-6 + 5e6 / 3e11);
  EXPECT_DOUBLE_EQ(kEightGpuNodes.all_reduce(10e6, 2, 1), all_reduce);
  EXPECT_DOUBLE_EQ(priced({.tp = 2}, {.end = 4}).seconds, 12e-3 + 16 * all_reduce);
}

TEST(StageModel, ShardingDividesTheStateAndAddsBuffers) {
  // The shard, two gathered layers, reduced gradients, and the backward pass of one layer.
  EXPECT_DOUBLE_EQ(priced({.shard = 4}, {.end = 4}).peak,
                   reserved_for(1200.0 / 4 + 200 + 600.0 / 4 + 1660 + 100 + 300));
}

TEST(StageModel, OffloadedStateIsOnTheHostAndUpdatedThere) {
  const StageChoice offloaded = priced({}, {.end = 4}, {.offloads_state = true});
  EXPECT_DOUBLE_EQ(offloaded.host, 1600e6);
  EXPECT_DOUBLE_EQ(offloaded.step_seconds, 0.4 + 5 * 1e-3);
}

TEST(StageModel, TiedWeightsCountOnceOnOneRank) {
  Variant variant = four_layers();
  variant.embedding.weights = variant.head.weights = 300e6;
  const double untied = priced({}, {.end = 4}, {}, 0, variant).peak;
  variant.tied = 300e6;
  EXPECT_NEAR(untied - priced({}, {.end = 4}, {}, 0, variant).peak, 300e6 * 1.04, 1);
}

TEST(StageModel, OnlyLoneRanksAndPlainPipelinesDoWithoutFsdp) {
  EXPECT_FALSE(uses_fsdp({.tp = 2}, false));
  EXPECT_FALSE(uses_fsdp({.dp = 2, .pp = 2}, false));
  EXPECT_TRUE(uses_fsdp({.dp = 2}, false));
  EXPECT_TRUE(uses_fsdp({.shard = 2, .pp = 2}, false));
  EXPECT_TRUE(uses_fsdp({}, true));
}

// The search for a layout bisects on the number of measures, which relies on this.
TEST(StageModel, AfterTheFirstMeasureEachFurtherOneNeverRaisesThePeak) {
  for (std::uint64_t seed = 0; seed < 100; ++seed) {
    std::mt19937_64 random(seed);
    const Degrees degrees{1 << random() % 2, 1 << random() % 3, 1 << random() % 2,
                          1 << random() % 3};
    const Schedule schedule{degrees.pp, 1 << random() % 2, random() % 2 == 0};
    StageChoice choice{.end = 4, .lightened = 1};
    double peak = priced(degrees, choice, schedule).peak;
    while (choice.offloaded < 4) {
      if (choice.recomputed + choice.lightened < 4) {
        ++choice.lightened;
      } else if (choice.lightened > 0) {
        --choice.lightened;
        ++choice.recomputed;
      } else {
        ++choice.offloaded;
      }
      const double before = std::exchange(peak, priced(degrees, choice, schedule).peak);
      EXPECT_LE(peak, before) << seed;
    }
  }
}

}  // namespace
}  // namespace memplan::planner
