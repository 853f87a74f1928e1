#include "memory/prediction.h"

#include <gtest/gtest.h>

#include <numeric>

#include "tests/trace_builder.h"

namespace memplan {
namespace {

TEST(Prediction, CategoriesFollowFromLifetimes) {
  TraceBuilder b;
  b.allocate({.bytes = 1}, Phase::kSetup);
  const AllocationId saved = b.allocate({.bytes = 1}, Phase::kForward);
  b.free(b.allocate({.bytes = 1}, Phase::kForward));
  b.allocate({.bytes = 1, .category = Category::kGradient}, Phase::kBackward);
  b.free(saved);
  b.mark(EventKind::kStepEnd);
  EXPECT_EQ(categorize(b.trace), (std::vector{Category::kOther, Category::kActivation,
                                              Category::kTemporary, Category::kGradient}));
}

TEST(Prediction, AnEstimateThatStraddlesTheLimitIsTooClose) {
  TraceBuilder b;
  b.allocate({.bytes = 40 * kMiB, .upper_bytes = 80 * kMiB});
  EXPECT_EQ(predict(b.trace, {}, {.budget = 30 * kMiB}).verdict, Verdict::kDoesNotFit);
  EXPECT_EQ(predict(b.trace, {}, {.budget = 60 * kMiB}).verdict, Verdict::kTooClose);
  EXPECT_EQ(predict(b.trace, {}, {.budget = 80 * kMiB}).verdict, Verdict::kFits);
}

TEST(Prediction, AnOptionalWorkspaceIsDeclined) {
  TraceBuilder b;
  b.free(b.allocate({.bytes = kGiB, .optional = true}));
  const Prediction prediction = predict(b.trace, {}, {.budget = 100 * kMiB});
  EXPECT_FALSE(prediction.failure);
  EXPECT_EQ(prediction.workspaces_declined, 1);
}

TEST(Prediction, TheScriptsOwnCapHolds) {
  TraceBuilder b;
  b.mark(EventKind::kSetLimit, 10 * kMiB);
  b.allocate({.bytes = 50 * kMiB});
  EXPECT_EQ(predict(b.trace, {}, {}).needed, 50 * kMiB);
}

TEST(Prediction, PinnedBlocksRoundUpAndAreReused) {
  TraceBuilder b;
  b.free(b.allocate({.bytes = 1100 * kMiB, .pinned = true}));
  b.allocate({.bytes = 2000 * kMiB, .pinned = true});
  EXPECT_EQ(predict(b.trace, {}, {}).peak_pinned, 2 * kGiB);
}

TEST(Prediction, TheNeedIsABoundaryAndTheBreakdownAddsUp) {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    const Trace trace = random_trace(seed, 300);
    const AllocatorConfig config{.expandable_segments = seed % 2 == 1};
    const Bytes needed = smallest_surviving_cap(trace, config);
    EXPECT_TRUE(predict(trace, config, {.budget = needed - 2 * kMiB}).failure);
    const Prediction fits = predict(trace, config, {.budget = needed});
    EXPECT_FALSE(fits.failure);
    EXPECT_EQ(std::reduce(fits.peak.bytes.begin(), fits.peak.bytes.end()),
              fits.stats.allocated.peak);
  }
}

}  // namespace
}  // namespace memplan
