#include "memory/allocator.h"

#include <gtest/gtest.h>

#include <random>

#include "core/errors.h"
#include "memory/compacting_allocator.h"

namespace memplan {
namespace {

std::unique_ptr<Allocator> allocator_with(std::string_view settings, Bytes capacity = kUnlimited) {
  if (settings == "moving") return std::make_unique<CompactingAllocator>(capacity);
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
    allocator->allocate(request, 0, {});
    EXPECT_EQ(allocator->stats().allocated.current, allocated) << request;
    EXPECT_EQ(allocator->stats().reserved.current, reserved) << request;
  }
}

TEST(Allocator, ReleasesItsCacheBeforeItFails) {
  const auto allocator = allocator_with("", 100 * kMiB);
  allocator->free(*allocator->allocate(60 * kMiB, 0, {}));
  EXPECT_TRUE(allocator->allocate(80 * kMiB, 0, {}));
  EXPECT_EQ(allocator->stats().retries, 1);
  EXPECT_FALSE(allocator->allocate(30 * kMiB, 0, {}));
}

TEST(Allocator, BreaksTiesAsEachReleaseDoes) {
  for (const int minor : {11, 13}) {
    const auto allocator = make_allocator(parse_allocator_config("", {2, minor}), {});
    const auto older = *allocator->allocate(20 * kMiB, 0, {});
    const auto lower = *allocator->allocate(20 * kMiB, 0, {});
    const Address expected = allocator->address(minor == 11 ? lower : older);
    allocator->free(older);
    allocator->free(lower);
    EXPECT_EQ(allocator->address(*allocator->allocate(20 * kMiB, 0, {})), expected);
  }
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
    std::vector<Allocator::Handle> live;
    for (int i = 0; i < 3000; ++i) {
      if (random() % 60 < live.size()) {
        const auto victim =
            std::next(live.begin(), static_cast<std::ptrdiff_t>(random() % live.size()));
        allocator->record_stream(*victim, static_cast<StreamId>(random() % 3));
        allocator->free(*victim);
        live.erase(victim);
        continue;
      }
      const auto bytes =
          static_cast<Bytes>(1 + random() % (std::uint64_t{1} << (10 + random() % 19)));
      const auto handle = allocator->allocate(bytes, static_cast<StreamId>(random() % 3),
                                              {.number = random() % 9 == 0 ? 1U : 0U});
      if (!handle) continue;
      ASSERT_GE(allocator->block_size(*handle), bytes);
      live.push_back(*handle);
      std::ranges::sort(live, {}, [&](auto block) { return allocator->address(block); });
      Address end = 0;
      for (const auto block : live) {
        ASSERT_GE(allocator->address(block), end);
        end = allocator->address(block) + allocator->block_size(block);
      }
      ASSERT_LE(stats.allocated.current, stats.active.current);
      ASSERT_LE(stats.active.current, stats.reserved.current);
      // The cap is tested against an ordinary segment, which may be less than a 20 MiB page.
      const bool caps_use = seed % 2 == 1 && std::string_view(GetParam()).ends_with("Async");
      ASSERT_LE((caps_use ? stats.allocated : stats.reserved).current,
                kCap + (seed % 2 == 1 ? 20 * kMiB : 0));
    }
    for (const auto handle : live) allocator->free(handle);
    allocator->release_pool(1);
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
                                         "expandable_segments:True,max_split_size_mb:32",
                                         "backend:cudaMallocAsync", "moving"));

}  // namespace
}  // namespace memplan
