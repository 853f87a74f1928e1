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
                   .with_gradients = 150e6,
                   .forward_seconds = 1e-3,
                   .backward_seconds = 2e-3,
                   .forward_reductions = 2,
                   .backward_reductions = 2};
  return {.hidden = 10e6,
          .reduced = 10e6,
          .embedding = {},
          .layers = std::vector(4, layer),
          .head = {},
          .options = {{{{.saving = 150e6, .seconds = 1e-4}},
                       {{.saving = 390e6, .seconds = 1e-3}, true, true},
                       {{.saving = 400e6, .host = 10e6, .seconds = 1.4e-3}, true, true}}}};
}

// The levels at which all four layers take each of those options.
constexpr std::int64_t kLightened = 4;
constexpr std::int64_t kRecomputed = 8;
constexpr std::int64_t kOffloaded = 12;

StageChoice priced(Degrees degrees, StageChoice choice, Schedule schedule = {},
                   std::int64_t stage = 0, const Variant& variant = four_layers()) {
  const OptimizerCost adam{.state = 2, .temporary = 1, .seconds = 1e-11, .host_seconds = 1e-9};
  StageModel model(variant, variant.layers, adam, kEightGpuNodes, degrees);
  model.set_schedule(schedule);
  return model.price(stage, choice);
}

// What a rank reserves for so many megabytes that stay, and so many that the passes allocate.
double reserved_for(double resident, double passing) {
  return (resident + passing * 1.04) * 1e6 + 130.0 * kMiB;
}

// Each layer has 400 MB of experts among its weights.
Variant with_experts() {
  Variant variant = four_layers();
  for (Part& layer : variant.layers) {
    layer.weights = layer.gradients = 500e6;
    layer.expert_weights = layer.expert_gradients = 400e6;
    layer.routed = 80e6;
  }
  return variant;
}

TEST(StageModel, OneGpuPeaksAtTheStartOfTheBackwardPass) {
  const StageChoice plain = priced({}, {.end = 4});
  // Weights and state. Then saved tensors, a hidden state and its gradient, and one layer's
  // temporaries and gradients.
  EXPECT_DOUBLE_EQ(plain.peak, reserved_for(400 + 800, 1600 + 20 + 150));
  EXPECT_DOUBLE_EQ(plain.seconds, 12e-3);
  EXPECT_DOUBLE_EQ(plain.step_seconds, 4e-3);
  EXPECT_EQ(plain.host, 0);
}

TEST(StageModel, EachMeasureTradesTimeForMemory) {
  const StageChoice lightened = priced({}, {.end = 4, .level = kLightened});
  // One layer at a time is whole again.
  EXPECT_DOUBLE_EQ(lightened.peak, reserved_for(1200, 3 * 250 + 400 + 20 + 150));
  EXPECT_DOUBLE_EQ(lightened.seconds, 12.4e-3);

  const StageChoice recomputed = priced({}, {.end = 4, .level = kRecomputed});
  // The peak moves to the end of the backward pass, where all the gradients exist.
  EXPECT_DOUBLE_EQ(recomputed.peak, reserved_for(1200, 300 + 400 + 10 + 150));
  EXPECT_DOUBLE_EQ(recomputed.seconds, 16e-3);

  const StageChoice offloaded = priced({}, {.end = 4, .level = kRecomputed + 2});
  EXPECT_DOUBLE_EQ(offloaded.host, 20e6);
  EXPECT_DOUBLE_EQ(offloaded.seconds, 16.8e-3);
}

TEST(StageModel, WhatTheLastLayerOffloadsStaysForTheLossAndIsNotHidden) {
  Variant variant = four_layers();
  variant.head.saved = 2000e6;
  variant.options = {{{{.saving = 300e6, .host = 300e6, .in_transit = 300e6}}}};
  const auto at = [&](Degrees degrees, std::int64_t level) {
    return priced(degrees, {.end = 4, .level = level}, {}, 0, variant);
  };
  EXPECT_NEAR(at({}, 0).peak - at({}, 3).peak, 900e6 * 1.04, 1);
  EXPECT_NEAR(at({}, 4).peak, at({}, 3).peak, 1);
  // With no head on the stage, nothing runs while the last layer's copies do.
  EXPECT_NEAR(at({.pp = 2}, 4).seconds - at({.pp = 2}, 3).seconds, 2 * 300e6 / 5e10, 1e-12);
}

TEST(StageModel, AnEarlierStageHoldsMoreMicroBatches) {
  const StageChoice first = priced({.pp = 2}, {.end = 2}, {.micro_batches = 4}, 0);
  const StageChoice last = priced({.pp = 2}, {.first = 2, .end = 4}, {.micro_batches = 4}, 1);
  // Weights, state and five buffers for the neighbour stay. One layer adds to the gradients.
  const double resident = 200 + 400 + 50;
  EXPECT_DOUBLE_EQ(first.peak, reserved_for(resident, 200 + 2 * 810 + 110));
  EXPECT_DOUBLE_EQ(last.peak, reserved_for(resident, 200 + 810 + 110));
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
                   reserved_for(1200.0 / 4 + 200 + 400.0 / 4, 1770 + 100 + 100));
}

TEST(StageModel, EachLowerStageOfZeroTradesMemoryForTime) {
  const auto under = [](std::int64_t zero) {
    const StageChoice choice = priced({.shard = 4}, {.end = 4}, {.accumulation = 8, .zero = zero});
    return std::pair(choice.peak, 8 * choice.seconds + choice.step_seconds);
  };
  for (const std::int64_t zero : {1, 2}) {
    EXPECT_GT(under(zero).first, under(zero + 1).first);
    EXPECT_LT(under(zero).second, under(zero + 1).second);
  }
}

TEST(StageModel, InterleavingHoldsMoreInFlight) {
  const auto host_bytes = [](std::int64_t interleave) {
    return priced({.pp = 4}, {.end = 4, .level = kOffloaded},
                  {.micro_batches = 16, .interleave = interleave})
        .host;
  };
  EXPECT_DOUBLE_EQ(host_bytes(1), 4 * 40e6);
  // Ten chunks warm up and one more starts, each with half of the stage's layers.
  EXPECT_DOUBLE_EQ(host_bytes(2), 5.5 * 40e6);
}

TEST(StageModel, MorePassesOfAStagesFirstChunkAreInFlight) {
  const Variant variant = four_layers();
  const OptimizerCost none;
  const auto host_bytes = [&](std::vector<std::int64_t> chunks) {
    StageModel model(variant, variant.layers, none, kEightGpuNodes, {.pp = 2}, std::move(chunks));
    model.set_schedule({.micro_batches = 8, .interleave = 2});
    return model.price(1, {.end = 4, .level = kOffloaded}).host;
  };
  EXPECT_DOUBLE_EQ(host_bytes({1, 2, 1, 2}), 3 * 2 * 10e6);
  // After five forward and two backward passes, all three in flight are of the first chunk.
  EXPECT_DOUBLE_EQ(host_bytes({1, 3, 1, 1}), 3 * 3 * 10e6);
}

TEST(StageModel, ExpertParallelismDividesTheExpertsAndExchangesTokens) {
  const auto under = [](std::int64_t ep) {
    return priced({.dp = 4, .pp = 2, .ep = ep}, {.end = 2}, {.micro_batches = 4}, 0,
                  with_experts());
  };
  // Two layers each shed 300 MB of weights, twice that of state, and as much of gradients.
  EXPECT_NEAR(under(1).peak - under(4).peak, (1800 + 600 * 1.04) * 1e6, 1);
  EXPECT_DOUBLE_EQ(kEightGpuNodes.all_to_all(80e6, 4), 20e-6 + 60e6 / 3e11);
  EXPECT_NEAR(under(4).seconds - under(1).seconds, 2 * 4 * kEightGpuNodes.all_to_all(80e6, 4),
              1e-12);
}

TEST(Degrees, EveryRankOfAStageHasOnePlaceAmongTheExperts) {
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    std::mt19937_64 random(seed);
    const auto draw = [&] { return static_cast<std::int64_t>(1 + random() % 6); };
    const Degrees degrees{.dp = draw(), .shard = draw(), .tp = draw(), .ep = draw()};
    if (degrees.stage_ranks() % degrees.ep != 0) continue;
    EXPECT_EQ(degrees.expert_replicas() * degrees.expert_shard() * degrees.ep,
              degrees.stage_ranks());
  }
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
  EXPECT_NEAR(untied - priced({}, {.end = 4}, {}, 0, variant).peak, 300e6, 1);
}

TEST(StageModel, OnlyLoneRanksAndPlainPipelinesDoWithoutFsdp) {
  EXPECT_FALSE(uses_fsdp({.tp = 2}, false));
  EXPECT_FALSE(uses_fsdp({.dp = 2, .pp = 2}, false));
  EXPECT_TRUE(uses_fsdp({.dp = 2}, false));
  EXPECT_TRUE(uses_fsdp({.shard = 2, .pp = 2}, false));
  EXPECT_TRUE(uses_fsdp({}, true));
}

// The search for a layout bisects on the level, which relies on this.
TEST(StageModel, AfterTheFirstMeasureEachFurtherOneNeverRaisesThePeak) {
  for (std::uint64_t seed = 0; seed < 100; ++seed) {
    std::mt19937_64 random(seed);
    const Degrees degrees{1 << random() % 2, 1 << random() % 3, 1 << random() % 2,
                          1 << random() % 3};
    const Schedule schedule{degrees.pp, 1 << random() % 2, random() % 2 == 0};
    StageChoice choice{.end = 4, .level = 1};
    double peak = priced(degrees, choice, schedule).peak;
    while (++choice.level <= kOffloaded) {
      const double before = std::exchange(peak, priced(degrees, choice, schedule).peak);
      EXPECT_LE(peak, before) << seed;
    }
  }
}

}  // namespace
}  // namespace memplan::planner
