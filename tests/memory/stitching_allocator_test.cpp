#include "memory/stitching_allocator.h"

#include <gtest/gtest.h>

#include <random>

namespace memplan {
namespace {

using Pieces = StitchingAllocator::Pieces;
constexpr Bytes kPage = StitchingAllocator::kPage;

TEST(StitchingAllocator, JoinsGapsAndGrowsOnlyByWhatTheyLack) {
  StitchingAllocator allocator(kUnlimited);
  std::vector<Allocator::Handle> blocks;
  for (const Bytes pages : {6, 11, 1, 10, 1}) {
    blocks.push_back(*allocator.allocate(pages * kPage, 0, {}));
  }
  allocator.free(blocks[0]);
  allocator.free(blocks[3]);
  const auto large = *allocator.allocate(17 * kPage - 512, 0, {});
  EXPECT_EQ(allocator.pieces(large),
            (Pieces{{29 * kPage, kPage}, {0, 6 * kPage}, {18 * kPage, 10 * kPage - 512}}));
  EXPECT_EQ(allocator.stats().reserved.peak, 30 * kPage);
}

TEST(StitchingAllocator, ARefusalChangesNothing) {
  StitchingAllocator allocator(10 * kPage);
  allocator.allocate(4 * kPage, 0, {});
  EXPECT_FALSE(allocator.allocate(6 * kPage + 1, 0, {}));
  EXPECT_EQ(allocator.stats().reserved.peak, 4 * kPage);
  EXPECT_TRUE(allocator.allocate(6 * kPage, 0, {}));
}

TEST(StitchingAllocator, PiecesNeverOverlapAndWasteIsOnlyPartsOfPages) {
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    std::mt19937_64 random(seed);
    StitchingAllocator allocator(500 * kMiB);
    std::vector<Allocator::Handle> live;
    for (int i = 0; i < 2000; ++i) {
      if (random() % 60 < live.size()) {
        std::swap(live[random() % live.size()], live.back());
        allocator.free(live.back());
        live.pop_back();
        continue;
      }
      const auto bytes =
          static_cast<Bytes>(1 + random() % (std::uint64_t{1} << (10 + random() % 19)));
      const Bytes before = allocator.stats().reserved.current;
      const auto handle = allocator.allocate(bytes, 0, {});
      if (!handle) continue;
      live.push_back(*handle);
      Pieces all;
      for (const auto block : live) {
        const Pieces& pieces = allocator.pieces(block);
        for (std::size_t at = 0; pieces.size() > 1 && at < pieces.size(); ++at) {
          ASSERT_EQ(pieces[at].first % kPage, 0);
          ASSERT_TRUE(at + 1 == pieces.size() || pieces[at].second % kPage == 0);
        }
        all.insert(all.end(), pieces.begin(), pieces.end());
      }
      std::ranges::sort(all);
      const bool has_grown = allocator.stats().reserved.current > before;
      Address end = 0;
      Bytes used = 0;
      Bytes idle_pages = 0;
      for (const auto& [address, size] : all) {
        ASSERT_GE(address, end);
        idle_pages += std::max<Bytes>(0, address / kPage - ceil_div(end, kPage));
        end = address + size;
        used += size;
      }
      ASSERT_EQ(used, allocator.stats().allocated.current);
      ASSERT_LE(end, allocator.stats().reserved.current);
      // It may spare a page in a gap when the free part of the top page does as well.
      ASSERT_TRUE(!has_grown || idle_pages <= 1);
    }
    for (const auto handle : live) allocator.free(handle);
    allocator.empty_cache();
    EXPECT_EQ(allocator.stats().reserved.current, 0);
  }
}

}  // namespace
}  // namespace memplan
