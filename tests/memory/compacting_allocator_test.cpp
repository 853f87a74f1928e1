#include "memory/compacting_allocator.h"

#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>

namespace memplan {
namespace {

TEST(CompactingAllocator, MovesOnlyWhenItCannotGrow) {
  for (const Bytes cap : {32 * kGiB, 80 * kGiB}) {
    CompactingAllocator arena(cap);
    std::vector<Allocator::Handle> blocks;
    for (const Bytes size : {6, 11, 1, 10}) blocks.push_back(*arena.allocate(size * kGiB, 0, {}));
    arena.free(blocks[0]);
    arena.free(blocks[3]);
    ASSERT_TRUE(arena.allocate(17 * kGiB, 0, {}));
    const bool tight = cap == 32 * kGiB;
    EXPECT_EQ(arena.take_moves().size(), tight ? 2 : 0);
    EXPECT_EQ(arena.stats().reserved.current, (tight ? 29 : 35) * kGiB);
  }
}

TEST(CompactingAllocator, MovesKeepEveryBlocksContentsAndSparePinnedOnes) {
  constexpr Bytes kUnit = CompactingAllocator::kAlignment;
  std::mt19937_64 random(1);
  CompactingAllocator arena(400 * kUnit, 4 * kUnit);
  std::vector<int> memory(400);
  const auto at = [&](Address address) { return memory.begin() + address / kUnit; };
  std::map<Allocator::Handle, int> live;
  std::set<Allocator::Handle> pinned;
  int moved = 0;
  for (int stamp = 1; stamp < 5000; ++stamp) {
    if (random() % 50 < live.size()) {
      const auto victim =
          std::next(live.begin(), static_cast<std::ptrdiff_t>(random() % live.size()));
      const auto first = at(arena.address(victim->first));
      const Bytes units = arena.block_size(victim->first) / kUnit;
      ASSERT_EQ(std::count(first, first + units, victim->second), units);
      arena.free(victim->first);
      pinned.erase(victim->first);
      live.erase(victim);
      continue;
    }
    const auto units = static_cast<Bytes>(1 + random() % 30);
    const auto handle = arena.allocate(units * kUnit, 0, {});
    for (const auto& move : arena.take_moves()) {
      ASSERT_TRUE(handle && !pinned.contains(move.block) && move.to < move.from);
      std::copy_n(at(move.from), move.size / kUnit, at(move.to));
      ++moved;
    }
    if (!handle) {
      ASSERT_TRUE(!pinned.empty() || arena.stats().allocated.current + units * kUnit > 400 * kUnit);
      continue;
    }
    std::fill_n(at(arena.address(*handle)), units, live[*handle] = stamp);
    if (random() % 15 == 0) arena.set_pinned(*pinned.insert(*handle).first, true);
  }
  EXPECT_GT(moved, 100);
}

TEST(SortedSet, AgreesWithTheStandardSet) {
  std::mt19937_64 random(2);
  SortedSet<std::uint64_t> ours;
  std::set<std::uint64_t> standard;
  for (int i = 0; i < 40000; ++i) {
    const std::uint64_t value = random() % 3000;
    const auto expected = standard.lower_bound(value);
    const std::uint64_t* found = ours.at(ours.lower_bound(value));
    ASSERT_EQ(found != nullptr ? *found : 3000, expected != standard.end() ? *expected : 3000);
    if (found != nullptr && (*found == value || i / 5000 % 2 == 1)) {
      ours.erase(ours.lower_bound(value));
      standard.erase(expected);
    } else {
      ours.insert(value);
      standard.insert(value);
    }
  }
  EXPECT_EQ(ours.items(), std::vector(standard.begin(), standard.end()));
}

}  // namespace
}  // namespace memplan
