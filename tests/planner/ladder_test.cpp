#include "planner/parallel/ladder.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <utility>

namespace memplan::planner {
namespace {

using Options = std::vector<std::optional<std::size_t>>;

constexpr LayerOption kCheap{{.saving = 100e6, .seconds = 1e-4}};
constexpr LayerOption kDear{{.saving = 300e6, .seconds = 2e-3}};
constexpr LayerOption kWhole{{.saving = 390e6, .seconds = 1e-3}, true, true};

TEST(Ladder, AStageClimbsOneLayerAtATime) {
  const Ladder ladder({{{kDear, kCheap}}}, {0, 0, 0});
  EXPECT_EQ(ladder.top(3), 6);
  EXPECT_EQ(ladder.options_at(0, 3, 1), (Options{1, std::nullopt, std::nullopt}));
  EXPECT_EQ(ladder.options_at(0, 3, 5), (Options{0, 0, 1}));
  const StageRelief relief = ladder.relief_at(0, 3, 5);
  EXPECT_DOUBLE_EQ(relief.all.saving, 700e6);
  EXPECT_DOUBLE_EQ(relief.last.saving, 100e6);
  EXPECT_DOUBLE_EQ(relief.before_last.saving, 300e6);
}

TEST(Ladder, AnOptionThatAnotherBeatsHasNoRung) {
  const Ladder ladder({{{kCheap, kDear, kWhole}}}, {0});
  ASSERT_EQ(ladder.top(1), 2);
  EXPECT_EQ(ladder.options_at(0, 1, 2), Options{2});
}

TEST(Ladder, ACheckpointPaysForItsCollectivesAgain) {
  const Ladder ladder({{.options = {kCheap, kDear, kWhole}, .collective_seconds = 5e-3}}, {0});
  ASSERT_EQ(ladder.top(1), 3);
  EXPECT_DOUBLE_EQ(ladder.relief_at(0, 1, 2).all.seconds, 2e-3);
  EXPECT_DOUBLE_EQ(ladder.relief_at(0, 1, 3).all.seconds, 6e-3);
}

TEST(Ladder, ReliefsAreThoseOfTheOptionsAndWholeCheckpointsComeFirst) {
  for (std::uint64_t seed = 0; seed < 100; ++seed) {
    std::mt19937_64 random(seed);
    const auto draw = [&](double most) { return std::uniform_real_distribution(0., most)(random); };
    std::vector<Ladder::Kind> kinds(1 + random() % 3);
    for (Ladder::Kind& kind : kinds) {
      for (std::size_t count = random() % 5; count > 0; --count)
        kind.options.push_back({{.saving = draw(4e8), .seconds = draw(2e-3)}});
      kind.options.push_back({{.saving = 4e8, .seconds = draw(4e-3)}, true, true});
    }
    std::vector<std::size_t> layers(2 + random() % 6);
    std::ranges::generate(layers, [&] { return random() % kinds.size(); });
    const Ladder ladder(kinds, layers);
    const std::int64_t end = std::ssize(layers);
    double saving = 0;
    for (std::int64_t level = 0; level <= ladder.top(end - 1); ++level) {
      std::vector<LayerOption> chosen;
      for (std::size_t layer = 1; const auto index : ladder.options_at(1, end, level)) {
        chosen.push_back(index ? kinds[layers[layer]].options[*index] : LayerOption());
        ++layer;
      }
      EXPECT_TRUE(std::ranges::is_partitioned(chosen, &LayerOption::is_whole)) << seed;
      std::vector<Relief> reliefs(chosen.size());
      std::ranges::transform(chosen, reliefs.begin(), &LayerOption::relief);
      const StageRelief expected = stage_relief(reliefs);
      const StageRelief actual = ladder.relief_at(1, end, level);
      EXPECT_NEAR(actual.all.seconds, expected.all.seconds, 1e-12) << seed;
      EXPECT_NEAR(actual.last.saving, expected.last.saving, 1) << seed;
      EXPECT_NEAR(actual.before_last.saving, expected.before_last.saving, 1) << seed;
      EXPECT_GE(actual.all.saving + 1, std::exchange(saving, actual.all.saving)) << seed;
    }
  }
}

}  // namespace
}  // namespace memplan::planner
