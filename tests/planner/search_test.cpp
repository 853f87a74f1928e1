#include "planner/single_gpu/search.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "core/errors.h"
#include "tests/planner/toy_job.h"

namespace memplan::planner {
namespace {

// Enough for the toy jobs, which have at most ten groups.
constexpr int kToyEffort = 30;

Search search_of(const ToyJob& job, bool exact = false) {
  return {job.trace(), job.survey, job.gpu, exact};
}

TEST(HeaviestStep, IsNotTheFirstAndEndsWithItsUpdate) {
  const ToyJob job;
  const Step step = job.step();
  EXPECT_EQ(step.begin, step.timeline.step_bounds().at(1));
  EXPECT_EQ(step.end, std::ssize(job.trace().events));
  EXPECT_NEAR(step.timeline.device_seconds(step.update_begin, step.end), 4 * 0.5e-3, 1e-12);
  EXPECT_EQ(ToyJob({.steps = 1}).step().begin, 0);
}

TEST(HeaviestStep, CountsTheSavedTensorsThatTheSurveyDropped) {
  ToyJob job({.steps = 4});
  const std::vector<std::int64_t> bounds = job.step().timeline.step_bounds();
  for (SectionRun& run : job.survey.runs) {
    for (SurveyValue& value : run.values)
      value.saved = value.saved && bounds[2] <= run.begin && run.begin < bounds[3];
  }
  EXPECT_EQ(job.step().begin, bounds[2]);
}

TEST(Search, RefusesATraceWithNoStep) {
  EXPECT_THROW(search_of(ToyJob({.steps = 0})), Unsupported);
}

TEST(Search, TheUntouchedJobHasItsOwnPeakAndTime) {
  const ToyJob job;
  const Solution untouched = search_of(job).untouched();
  // Four layers' weights, state and saved tensors, and the first gradient.
  EXPECT_EQ(untouched.peak, (4 * (16 + 32 + 72) + 16) * kMiB);
  const double first_launch = host_seconds_of(job.trace()).front();
  EXPECT_NEAR(untouched.seconds, first_launch + 4 * (2.05e-3 + 4e-3 + 0.5e-3), 1e-12);
  EXPECT_EQ(untouched.host_bytes, 0);
  EXPECT_FALSE(untouched.mode);
  EXPECT_FALSE(untouched.waits_for_host);
  EXPECT_FALSE(untouched.may_wait_for_host);
}

TEST(Search, ShortKernelsWaitForTheHost) {
  const ToyJob job({.layers = {{.product_nanoseconds = 2000, .gelu_nanoseconds = 1000}}});
  const Solution untouched = search_of(job).untouched();
  EXPECT_TRUE(untouched.waits_for_host);
  EXPECT_TRUE(untouched.may_wait_for_host);
  const Step step = job.step();
  // The update's kernel runs after the last launch.
  EXPECT_NEAR(untouched.seconds, step.timeline.host_seconds(step.begin, step.end) + 1e-6, 1e-12);
}

TEST(Search, WithRoomToSpareAnExactPlanChangesNothing) {
  const ToyJob job;
  const Search search = search_of(job, true);
  const Solution found = search.fastest(kGiB, kGiB, kToyEffort).value();
  EXPECT_FALSE(found.mode);
  EXPECT_EQ(found.peak, search.untouched().peak);
  EXPECT_EQ(found.seconds, search.untouched().seconds);
}

TEST(Search, ASmallShortfallIsMetByRecomputingOneCheapOp) {
  const ToyJob job;
  const Search search = search_of(job, true);
  const Solution untouched = search.untouched();
  const Solution found = search.fastest(untouched.peak - 20 * kMiB, 0, kToyEffort).value();
  std::vector<std::string> recomputed;
  for (const auto& [name, option] : found.sections)
    recomputed.insert(recomputed.end(), option.recompute.begin(), option.recompute.end());
  EXPECT_EQ(recomputed, std::vector<std::string>{"gelu"});
  // The first kernel also waits while the executor follows the first layer.
  const double following = following_seconds(job.survey.runs.back(), job.gpu).forward;
  EXPECT_NEAR(found.seconds, untouched.seconds + 50e-6 + following, 1e-12);
  EXPECT_NEAR(found.seconds_with_state_alone, untouched.seconds, 1e-12);
}

TEST(Search, FindsNothingBelowWhatOneLayerNeeds) {
  const ToyJob job;
  EXPECT_FALSE(search_of(job).fastest(72 * kMiB, kUnlimited, kToyEffort));
}

TEST(Search, LeavesTheStateAloneIfTheOptimizerCannotStepInParts) {
  ToyJob job;
  job.survey.updates_separately = false;
  const Solution leanest = search_of(job).leanest(kUnlimited);
  EXPECT_FALSE(leanest.mode);
  EXPECT_TRUE(leanest.chunks.empty());
  EXPECT_LT(leanest.peak, search_of(job).untouched().peak);
}

TEST(Search, TheScriptsHabitsRuleMeasuresOut) {
  // With so fast a CPU, its updates are the best way to do without the state.
  const auto mode_for = [](const ToyScript& script) {
    ToyJob job(script);
    job.gpu.host_giga_updates_per_second = 20;
    const Search search = search_of(job);
    return search.fastest(6 * 64 * kMiB * 2, kUnlimited, kToyEffort).value().mode.value();
  };
  const std::vector<ToyLayer> heavy(6, {.weight = 64 * kMiB, .input = kMiB});
  const StateMode plain = mode_for({.layers = heavy});
  EXPECT_TRUE(plain.in_backward && plain.fused && plain.cpu_updates);
  EXPECT_FALSE(mode_for({.layers = heavy, .clips_gradients = true}).in_backward);
  EXPECT_FALSE(mode_for({.layers = heavy, .averages_weights = true}).cpu_updates);
}

TEST(Search, KeepsBothBudgetsAndMoreMemoryIsNeverMuchSlower) {
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    const ToyJob job(random_toy_script(seed));
    const Search search = search_of(job);
    const Bytes host_budget = std::array{Bytes{0}, 200 * kMiB, 64 * kGiB}.at(seed % 3);
    const Solution leanest = search.leanest(host_budget);
    const Solution untouched = search.untouched();
    EXPECT_LE(leanest.host_bytes, host_budget) << seed;
    ASSERT_LE(leanest.peak, untouched.peak) << seed;
    double best = HUGE_VAL;
    for (Bytes quarters = 1; quarters <= 4; ++quarters) {
      const Bytes budget = leanest.peak + (untouched.peak - leanest.peak) * quarters / 4;
      const Solution found = search.fastest(budget, host_budget, kToyEffort).value();
      EXPECT_LE(found.peak, budget) << seed;
      EXPECT_LE(found.host_bytes, host_budget) << seed;
      // A plan that copies must win by a margin, so a simpler one can be slower.
      EXPECT_LE(found.seconds, 1.06 * best) << seed;
      best = std::min(best, found.seconds);
    }
    EXPECT_LE(best, untouched.seconds * (1 + 1e-9)) << seed;
  }
}

TEST(Search, AnExactPlanNeitherFusesNorUpdatesOnTheCpu) {
  int managed = 0;
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    const ToyJob job(random_toy_script(seed));
    const Search search = search_of(job, true);
    const Solution leanest = search.leanest(kUnlimited);
    const Bytes budget = leanest.peak + (search.untouched().peak - leanest.peak) / 4;
    for (const Solution& found :
         {leanest, search.fastest(budget, kUnlimited, kToyEffort).value()}) {
      managed += found.mode ? 1 : 0;
      EXPECT_FALSE(found.mode && found.mode->fused) << seed;
      EXPECT_TRUE(std::ranges::none_of(found.chunks, &ChunkOption::cpu_update)) << seed;
    }
  }
  EXPECT_GT(managed, 0);
}

}  // namespace
}  // namespace memplan::planner
