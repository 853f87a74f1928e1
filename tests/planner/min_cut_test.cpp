#include "planner/min_cut.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <tuple>

namespace memplan::planner {
namespace {

TEST(MinCut, CutsTheNarrowestEdgeOfAChain) {
  MinCut cut(4);
  cut.connect(MinCut::kSource, 2, 5);
  cut.connect(2, 3, 1);
  cut.connect(3, MinCut::kSink, 5);
  EXPECT_EQ(cut.solve(), (std::vector{true, false, true, false}));
}

TEST(MinCut, PaysMoreRatherThanCutAForbiddenEdge) {
  MinCut cut(4);
  cut.connect(MinCut::kSource, 2, MinCut::kForbidden);
  cut.connect(2, 3, MinCut::kForbidden);
  cut.connect(3, MinCut::kSink, 1e6);
  EXPECT_EQ(cut.solve(), (std::vector{true, false, true, true}));
}

// The first path, through 2 and 4, takes the only way that 3 has to the sink.
TEST(MinCut, ReroutesAPathThatBlocksAnother) {
  MinCut cut(6);
  cut.connect(MinCut::kSource, 2, 1);
  cut.connect(MinCut::kSource, 3, 1);
  cut.connect(2, 4, 1);
  cut.connect(2, 5, 1);
  cut.connect(3, 4, 1);
  cut.connect(4, MinCut::kSink, 1);
  cut.connect(5, MinCut::kSink, 1);
  EXPECT_EQ(cut.solve(), (std::vector{true, false, false, false, false, false}));
}

TEST(MinCut, IsTheCheapestOfAllCutsAndTheSmallestOfThose) {
  constexpr std::size_t kNodes = 8;
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    std::mt19937_64 random(seed);
    MinCut cut(kNodes);
    std::vector<std::tuple<std::size_t, std::size_t, double>> edges(random() % 30);
    for (auto& [from, to, cost] : edges) {
      from = random() % kNodes;
      to = random() % kNodes;
      cost = static_cast<double>(random() % 5);
      cut.connect(from, to, cost);
    }
    const auto cost_and_size = [&](const std::vector<bool>& side) {
      double sum = 0;
      for (const auto& [from, to, cost] : edges) sum += side[from] && !side[to] ? cost : 0;
      return std::pair(sum, std::ranges::count(side, true));
    };
    std::vector<std::vector<bool>> sides;
    for (std::size_t bits = 0; bits < 1U << (kNodes - MinCut::kFirstNode); ++bits) {
      std::vector<bool>& side = sides.emplace_back(std::vector{true, false});
      for (std::size_t rest = bits; side.size() < kNodes; rest /= 2) side.push_back(rest % 2 == 1);
    }
    EXPECT_EQ(cut.solve(), *std::ranges::min_element(sides, {}, cost_and_size)) << seed;
  }
}

}  // namespace
}  // namespace memplan::planner
