#include "planner/single_gpu/live_bytes.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace memplan::planner {
namespace {

TEST(LiveBytes, AHoldRaisesAPeakOnlyByWhatItAddsAboveIt) {
  const LiveBytes live({10, 0, 4, 4}, {{-5, 20, 100}, {1, 2, 50}, {6, 8, 30}});
  EXPECT_EQ(live.peaks(), (std::vector<double>{150, 130}));
  EXPECT_EQ(live.rise({{2, 7, 60}}), (std::vector<double>{10, 60}));
  EXPECT_EQ(live.rise({{8, 10, 20}}), (std::vector<double>{0, 0}));
  EXPECT_EQ(live.rise({{7, 3, 999}}), (std::vector<double>{0, 0}));
}

TEST(LiveBytes, AgreesWithCountingEveryEvent) {
  const std::vector<std::int64_t> cuts{5, 6, 14, 25, 35};
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    std::mt19937_64 random(seed);
    const auto draw = [&] { return static_cast<std::int64_t>(random() % 40); };
    std::vector<Hold> holds(12);
    for (Hold& hold : holds) hold = {draw(), draw(), draw()};
    const auto middle = holds.begin() + 8;
    const LiveBytes live(cuts, {holds.begin(), middle});
    const std::vector<double> rise = live.rise({middle, holds.end()});
    for (std::size_t i = 0; i + 1 < cuts.size(); ++i) {
      Bytes peak = 0;
      for (std::int64_t event = cuts[i]; event < cuts[i + 1]; ++event) {
        Bytes sum = 0;
        for (const Hold& hold : holds)
          sum += hold.begin <= event && event < hold.end ? hold.bytes : 0;
        peak = std::max(peak, sum);
      }
      EXPECT_EQ(live.peaks()[i] + rise[i], static_cast<double>(peak)) << seed;
    }
  }
}

}  // namespace
}  // namespace memplan::planner
