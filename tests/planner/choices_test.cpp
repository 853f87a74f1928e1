#include "planner/single_gpu/choices.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace memplan::planner {
namespace {

constexpr std::size_t kGroups = 6;
constexpr std::size_t kOptions = 3;

Choices random_choices(std::uint64_t seed) {
  std::mt19937_64 random(seed);
  std::uniform_real_distribution<double> unit;
  Choices choices{{.bytes = {0, 0}}, std::vector<std::vector<Load>>(kGroups), {3e9, 3e9}};
  for (auto& group : choices.groups) {
    for (std::size_t option = 0; option < kOptions; ++option) {
      const double share = static_cast<double>(option) * 5e8;
      Load& load = group.emplace_back(Load{.bytes = {share * unit(random), share * unit(random)}});
      load.on(Period::kBackward, Lane::kCompute) =
          1 + unit(random) * static_cast<double>(kOptions - option);
      load.on(Period::kForward, Lane::kToHost) = unit(random);
    }
  }
  return choices;
}

bool fits(const Load& load) { return std::ranges::max(load.bytes) <= 3e9; }

TEST(Choices, TheSearchIsCloseToTheBestOfAll) {
  for (std::uint64_t seed = 0; seed < 10; ++seed) {
    const Choices choices = random_choices(seed);
    const Load found = total(choices, fastest(choices).value());
    EXPECT_TRUE(fits(found));
    for (std::size_t code = 0; code < 729; ++code) {
      Picks picks;
      for (std::size_t rest = code; picks.size() < kGroups; rest /= kOptions)
        picks.push_back(rest % kOptions);
      const Load other = total(choices, picks);
      EXPECT_TRUE(!fits(other) || found.step_seconds() <= 1.02 * other.step_seconds());
    }
  }
}

}  // namespace
}  // namespace memplan::planner
