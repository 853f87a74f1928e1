#include "memory/allocator.h"

#include <gtest/gtest.h>

#include <map>
#include <random>

#include "core/errors.h"

namespace memplan {
namespace {

std::unique_ptr<Allocator> allocator_with(std::string_view settings, Bytes capacity = kUnlimited) {
  return make_allocator(parse_allocator_config(settings, {}), {.capacity = capacity});
}

TEST(Allocator, RoundsAndSplitsAsPyTorchDoes) {
  const std::vector<std::tuple<const char*, Bytes, Bytes, Bytes>> cases{
      {"", 1, 512, 2 * kMiB},
      {"", kMiB + 1, kMiB + 512, 20 * kMiB},
      {"", 21 * kMiB / 2, 21 * kMiB / 2, 12 * kMiB},
      {"", 11 * kMiB, 12 * kMiB, 12 * kMiB},
      {"expandable_segments:True", 11 * kMiB, 11 * kMiB, 20 * kMiB},
      {"roundup_power2_divisions:4", 33 * kMiB, 40 * kMiB, 40 * kMiB},
  };
  for (const auto& [settings, request, allocated, reserved] : cases) {
    const auto allocator = allocator_with(settings);
    allocator->allocate(request, 0);
    EXPECT_EQ(allocator->stats().allocated.current, allocated) << request;
    EXPECT_EQ(allocator->stats().reserved.current, reserved) << request;
  }
}

TEST(Allocator, ReleasesItsCacheBeforeItFails) {
  const auto allocator = allocator_with("", 100 * kMiB);
  allocator->free(*allocator->allocate(60 * kMiB, 0));
  EXPECT_TRUE(allocator->allocate(80 * kMiB, 0));
  EXPECT_EQ(allocator->stats().retries, 1);
  EXPECT_FALSE(allocator->allocate(30 * kMiB, 0));
}

TEST(AllocatorConfig, RefusesBadSettings) {
  for (const char* text : {"x:1", "backend", "max_split_size_mb:5", "expandable_segments:true",
                           "roundup_power2_divisions:3", "roundup_power2_divisions:[3:2]",
                           "garbage_collection_threshold:nan"}) {
    EXPECT_THROW(parse_allocator_config(text, {}), BadInput) << text;
  }
}

class AllocatorContract : public testing::TestWithParam<const char*> {};

TEST_P(AllocatorContract, BlocksNeverOverlapAndEverythingComesBack) {
  constexpr Bytes kCap = 500 * kMiB;
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    std::mt19937_64 random(seed);
    const auto allocator = allocator_with(GetParam(), seed % 2 == 0 ? kCap : kUnlimited);
    if (seed % 2 == 1) allocator->set_cap(kCap);
    const MemoryStats& stats = allocator->stats();
    std::map<Address, Allocator::Handle> live;
    for (int i = 0; i < 3000; ++i) {
      if (random() % 60 < live.size()) {
        const auto victim =
            std::next(live.begin(), static_cast<std::ptrdiff_t>(random() % live.size()));
        allocator->record_stream(victim->second, static_cast<StreamId>(random() % 3));
        allocator->free(victim->second);
        live.erase(victim);
        continue;
      }
      const auto bytes =
          static_cast<Bytes>(1 + random() % (std::uint64_t{1} << (10 + random() % 19)));
      const auto handle = allocator->allocate(bytes, static_cast<StreamId>(random() % 3));
      if (!handle) continue;
      ASSERT_GE(allocator->block_size(*handle), bytes);
      ASSERT_TRUE(live.emplace(allocator->address(*handle), *handle).second);
      Address end = 0;
      for (const auto& [address, block] : live) {
        ASSERT_GE(address, end);
        end = address + allocator->block_size(block);
      }
      ASSERT_LE(stats.allocated.current, stats.active.current);
      ASSERT_LE(stats.active.current, stats.reserved.current);
      // The cap is tested against an ordinary segment, which may be less than a 20 MiB page.
      ASSERT_LE(stats.reserved.current, kCap + (seed % 2 == 1 ? 20 * kMiB : 0));
    }
    for (const auto& [address, handle] : live) allocator->free(handle);
    allocator->empty_cache();
    EXPECT_EQ(stats.requested.current, 0);
    EXPECT_EQ(stats.reserved.current, 0);
  }
}

INSTANTIATE_TEST_SUITE_P(Settings, AllocatorContract,
                         testing::Values("", "max_split_size_mb:32",
                                         "roundup_power2_divisions:[4:8,>:2]",
                                         "garbage_collection_threshold:0.5",
                                         "expandable_segments:True",
                                         "expandable_segments:True,max_split_size_mb:32"));

}  // namespace
}  // namespace memplan
