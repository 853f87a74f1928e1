#include "planner/single_gpu/model_state.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "planner/single_gpu/live_bytes.h"
#include "tests/planner/toy_job.h"

namespace memplan::planner {
namespace {

std::vector<ChunkOption> options_of_chunk(const ToyJob& job, std::size_t index,
                                          const StateMode& mode) {
  const Step step = job.step();
  return chunk_options(step, pack(step), index, mode, habits_of(step));
}

double peak_over(const Step& step, const std::vector<Hold>& holds) {
  return LiveBytes({step.begin, step.end}, holds).peaks().at(0);
}

TEST(Habits, APlainLoopLeavesEverythingAlone) {
  ToyJob job;
  const Habits habits = habits_of(job.step());
  EXPECT_TRUE(habits.leaves_gradients_alone);
  EXPECT_TRUE(habits.leaves_weights_alone);
  EXPECT_EQ(habits.gradient_passes, 0);
  job.survey.steady_schedule = false;
  EXPECT_FALSE(habits_of(job.step()).leaves_gradients_alone);
}

TEST(Habits, ClippingAndAccumulatingGoOverTheGradients) {
  const Habits clipping = habits_of(ToyJob({.clips_gradients = true}).step());
  EXPECT_FALSE(clipping.leaves_gradients_alone);
  EXPECT_TRUE(clipping.leaves_weights_alone);
  EXPECT_EQ(clipping.gradient_passes, 1);
  const Habits accumulating = habits_of(ToyJob({.micro_batches = 4}).step());
  EXPECT_FALSE(accumulating.leaves_gradients_alone);
  EXPECT_EQ(accumulating.gradient_passes, 3);
}

TEST(Habits, AveragingAfterTheUpdateUsesOnlyTheWeights) {
  const Habits habits = habits_of(ToyJob({.averages_weights = true}).step());
  EXPECT_TRUE(habits.leaves_gradients_alone);
  EXPECT_FALSE(habits.leaves_weights_alone);
}

TEST(Packing, ChunksFollowTheOrderOfFirstUse) {
  ToyJob job;
  std::ranges::reverse(job.survey.parameters);
  const Packing packing = pack(job.step());
  EXPECT_EQ(packing.chunk_bytes, 16 * kMiB);
  ASSERT_EQ(packing.chunks.size(), 4);
  const Chunk& first = packing.chunks[0];
  EXPECT_EQ(first.parameters, std::vector<std::size_t>{3});
  EXPECT_EQ(std::tuple(first.pageable, first.trained, first.state, first.trained_elements),
            std::tuple(16 * kMiB, 16 * kMiB, 32 * kMiB, 4 * kMiB));
  EXPECT_EQ(first.ready_at, job.survey.parameters[3].gradients[1].event);
}

TEST(Packing, AnOutlierStandsAlone) {
  ToyScript script{.layers = std::vector<ToyLayer>(21, {.weight = kMiB})};
  script.layers[0].weight = 64 * kMiB;
  const Packing packing = pack(ToyJob(script).step());
  EXPECT_EQ(packing.chunk_bytes, kMiB);
  ASSERT_EQ(packing.chunks.size(), 21);
  EXPECT_TRUE(packing.chunks[0].oversize);
  EXPECT_EQ(packing.chunks[0].pageable, 0);
  EXPECT_EQ(packing.chunks[0].trained, 64 * kMiB);
}

TEST(Packing, SmallWeightsShareAChunkUnlessTheirModelsDiffer) {
  ToyJob job({.layers = {{}, {.weight = 8 * kMiB}, {.weight = 8 * kMiB}}});
  EXPECT_EQ(pack(job.step()).chunks.back().parameters, (std::vector<std::size_t>{1, 2}));
  job.survey.parameters[2].model = "critic";
  EXPECT_EQ(pack(job.step()).chunks.back().parameters, std::vector<std::size_t>{2});
}

TEST(Packing, EachParameterIsInOneChunkThatFitsASlot) {
  for (std::uint64_t seed = 0; seed < 30; ++seed) {
    const ToyJob job(random_toy_script(seed));
    const Packing packing = pack(job.step());
    std::vector<std::size_t> packed;
    for (const Chunk& chunk : packing.chunks) {
      EXPECT_LE(chunk.pageable, packing.chunk_bytes) << seed;
      packed.insert(packed.end(), chunk.parameters.begin(), chunk.parameters.end());
    }
    std::vector<std::size_t> all(job.survey.parameters.size());
    std::iota(all.begin(), all.end(), 0);
    EXPECT_EQ(packed, all) << seed;
  }
}

TEST(ModelState, TheModeDecidesWhichOptionsThereAre) {
  ToyJob job;
  using Rows = std::vector<std::string>;
  // The letters say what is on the host: weights, gradients and state.
  const auto rows = [&](const StateMode& mode) {
    Rows all;
    for (const ChunkOption& option : options_of_chunk(job, 1, mode)) {
      const std::array updaters{"", " cpu", " overlapped"};
      all.push_back(std::string{option.weights_on_host ? 'w' : '-',
                                option.gradients_on_host ? 'g' : '-',
                                option.state_on_host ? 's' : '-'} +
                    updaters.at(static_cast<std::size_t>(option.updater)));
    }
    return all;
  };
  EXPECT_EQ(rows({}), Rows{"---"});
  EXPECT_EQ(rows({.streams = true}), (Rows{"---", "--s", "-gs"}));
  EXPECT_EQ(rows({.in_backward = true, .streams = true, .slots = 2, .cpu_updates = true}),
            (Rows{"---", "--s", "-gs cpu", "w--", "w-s", "wgs cpu"}));
  const StateMode widest{.streams = true, .slots = 2, .cpu_updates = true};
  EXPECT_EQ(rows(widest), (Rows{"---", "--s", "-gs", "-gs cpu", "w--", "w-s", "wgs", "wgs cpu",
                                "wgs overlapped"}));
  job.survey.parameters[1].gradients.clear();
  EXPECT_EQ(rows(widest), (Rows{"---", "w--"}));
}

TEST(ModelState, WhatLeavesTheGpuIsHeldOnTheHostAndCopied) {
  const ToyJob job;
  std::vector<ChunkOption> options = options_of_chunk(job, 1, {.streams = true, .slots = 2});
  Cost& resident = options.at(0).cost;
  EXPECT_EQ(peak_over(job.step(), resident.holds), 64 * kMiB);
  EXPECT_EQ(resident.host_bytes, 0);
  EXPECT_NEAR(resident.load.on(Period::kUpdate, Lane::kCompute), 0.5e-3, 1e-9);

  Cost& state_away = options.at(1).cost;
  EXPECT_EQ(peak_over(job.step(), state_away.holds), 32 * kMiB);
  EXPECT_EQ(state_away.host_bytes, 32 * kMiB);
  EXPECT_DOUBLE_EQ(state_away.load.on(Period::kUpdate, Lane::kToDevice), 32.0 * kMiB / 20e9);
  EXPECT_DOUBLE_EQ(state_away.load.on(Period::kUpdate, Lane::kToHost), 32.0 * kMiB / 10e9);
  EXPECT_DOUBLE_EQ(state_away.load.on(Period::kUpdate, Lane::kBothWays), 64.0 * kMiB / 25e9);

  Cost& weights_away = options.at(3).cost;
  EXPECT_EQ(peak_over(job.step(), weights_away.holds), 48 * kMiB);
  EXPECT_EQ(weights_away.host_bytes, 16 * kMiB);
  for (const Period period : {Period::kForward, Period::kBackward, Period::kUpdate})
    EXPECT_DOUBLE_EQ(weights_away.load.on(period, Lane::kToDevice), 16.0 * kMiB / 20e9);
}

TEST(ModelState, FusingSpeedsUpTheUpdateOnBothProcessors) {
  const ToyJob job;
  auto plain = options_of_chunk(job, 1, {.streams = true, .cpu_updates = true});
  auto fused = options_of_chunk(job, 1, {.streams = true, .fused = true, .cpu_updates = true});
  EXPECT_DOUBLE_EQ(fused.front().cost.load.on(Period::kUpdate, Lane::kCompute),
                   1.55 * (3 * 16 + 2 * 32) * kMiB / 1000e9);
  const double on_cpu = 4.0 * kMiB / (0.64 * 2e9);
  EXPECT_DOUBLE_EQ(fused.back().cost.load.on(Period::kUpdate, Lane::kCpu), on_cpu);
  EXPECT_DOUBLE_EQ(plain.back().cost.load.on(Period::kUpdate, Lane::kCpu), 4 * on_cpu);
  EXPECT_EQ(fused.back().cost.host_bytes, 64 * kMiB);
}

TEST(ModelState, AnUpdateInTheBackwardPassFreesTheGradientAtOnce) {
  const ToyJob job;
  const Step step = job.step();
  const auto before_update = [&](const StateMode& mode) {
    const std::vector<Hold> holds = options_of_chunk(job, 1, mode).at(0).cost.holds;
    return LiveBytes({step.update_begin - 1, step.update_begin}, holds).peaks().at(0);
  };
  EXPECT_EQ(before_update({}), 64 * kMiB);
  EXPECT_EQ(before_update({.in_backward = true}), 48 * kMiB);
}

TEST(ModelState, TheSharedCostIsTheSlotsTheVisitorsAndTheOptimizersTemporary) {
  const ToyJob job;
  const Step step = job.step();
  const auto peak = [&](const StateMode& mode) {
    return peak_over(step, shared_cost(step, pack(step), mode).holds);
  };
  EXPECT_EQ(peak({.fused = true}), 0);
  EXPECT_EQ(peak({}), 16 * kMiB);
  EXPECT_EQ(peak({.slots = 4, .fused = true}), 64 * kMiB);
  EXPECT_EQ(peak({.streams = true, .fused = true}), 2 * 48 * kMiB);
  EXPECT_EQ(peak({.in_backward = true, .streams = true}), 2 * 32 * kMiB);
}

TEST(ModelState, ResidentChunksAndTheRestAddUpToTheTrace) {
  for (std::uint64_t seed = 0; seed < 30; ++seed) {
    const ToyJob job(random_toy_script(seed));
    const Step step = job.step();
    const Packing packing = pack(step);
    std::vector<Hold> holds = holds_besides_state(step, packing);
    for (std::size_t i = 0; i < packing.chunks.size(); ++i) {
      const Cost cost = chunk_options(step, packing, i, {}, {}).at(0).cost;
      holds.insert(holds.end(), cost.holds.begin(), cost.holds.end());
    }
    std::vector<std::int64_t> events(static_cast<std::size_t>(step.end - step.begin + 1));
    std::iota(events.begin(), events.end(), step.begin);
    EXPECT_EQ(LiveBytes(events, holds).peaks(), LiveBytes(events, all_holds(step.timeline)).peaks())
        << seed;
  }
}

}  // namespace
}  // namespace memplan::planner
