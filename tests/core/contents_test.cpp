#include "core/contents.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <utility>
#include <vector>

namespace memplan {
namespace {

TEST(Contents, ACopyHasTheIdentityOfItsOriginal) {
  Contents first;
  Contents second;
  first.write(0, 64, 7);
  second.copy(128, 32, first, 0);
  second.copy(160, 32, first, 32);
  EXPECT_EQ(second.identity(128, 64), first.identity(0, 64));
  EXPECT_NE(first.identity(0, 32), first.identity(32, 32));
}

TEST(Contents, ZerosAreAlikeWhereverTheyAre) {
  Contents contents;
  contents.write(0, 16, Contents::kZeros);
  contents.write(16, 48, Contents::kZeros);
  EXPECT_TRUE(contents.is_zero(8, 32));
  EXPECT_EQ(contents.identity(0, 20), contents.identity(40, 20));
  EXPECT_FALSE(contents.is_zero(60, 8));
}

TEST(Contents, RangesHaveOneIdentityExactlyWhenTheirBytesAreTheSame) {
  constexpr Bytes kSize = 24;
  using Origin = std::pair<Identity, Bytes>;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto up_to = [&](Bytes most) {
    return std::uniform_int_distribution<Bytes>(0, most)(random);
  };
  std::array<Contents, 2> blocks;
  std::array<std::vector<Origin>, 2> bytes{std::vector<Origin>(kSize), std::vector<Origin>(kSize)};
  int alike = 0;
  for (int round = 0; round < 5000; ++round) {
    const Bytes size = up_to(8);
    const Bytes to = up_to(kSize - size);
    const Bytes from = up_to(kSize - size);
    const auto target = static_cast<std::size_t>(up_to(1));
    const auto other = static_cast<std::size_t>(up_to(1));
    std::vector<Origin> moved(bytes.at(other).begin() + from,
                              bytes.at(other).begin() + from + size);
    const bool same = std::equal(moved.begin(), moved.end(), bytes.at(target).begin() + to);
    alike += same && size > 0 ? 1 : 0;
    ASSERT_EQ(blocks.at(target).identity(to, size) == blocks.at(other).identity(from, size), same);
    if (up_to(2) == 0) {
      const auto source = static_cast<Identity>(1 + up_to(3));
      blocks.at(target).write(to, size, source);
      Bytes offset = 0;
      for (Origin& each : moved) each = {source, source == Contents::kZeros ? 0 : offset++};
    } else {
      blocks.at(target).copy(to, size, blocks.at(other), from);
    }
    std::ranges::copy(moved, bytes.at(target).begin() + to);
  }
  EXPECT_GT(alike, 100);
}

}  // namespace
}  // namespace memplan
