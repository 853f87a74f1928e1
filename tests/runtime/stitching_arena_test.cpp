#include "runtime/stitching_arena.h"

#include <random>

#include "tests/runtime/on_device.h"

namespace memplan::runtime {
namespace {

using std::chrono_literals::operator""ms;

class StitchingArenas : public OnDevice {
 protected:
  Array over(std::byte* data, Bytes bytes) {
    return {device(), {bytes}, kBytes, fixed_memory(MemoryKind::kGpu, data, bytes, {})};
  }
};

TEST_P(StitchingArenas, BlocksKeepTheirContentsAndARepeatedStepMapsNothing) {
  const Stream stream(device());
  StitchingArena arena(device(), 64 * kMiB);
  std::vector<std::int64_t> stitched;
  for (int step = 0; step < 3; ++step) {
    std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
    std::vector<std::pair<Array, std::uint64_t>> live;
    const auto drop = [&](std::size_t index) {
      std::swap(live[index], live.back());
      EXPECT_TRUE(holds(live.back().first, live.back().second, stream));
      arena.free(live.back().first.data());
      live.pop_back();
    };
    for (std::uint64_t stamp = 1; stamp < 14; ++stamp) {
      if (live.size() == 4) drop(random() % 4);
      const auto bytes = static_cast<Bytes>(2 * kMiB + random() % (stamp * kMiB / 2));
      live.emplace_back(over(arena.allocate(bytes, stream.handle()), bytes), stamp);
      write(live.back().first, stamp, stream);
    }
    while (!live.empty()) drop(0);
    stitched.push_back(arena.pages_stitched());
  }
  EXPECT_GT(stitched[0], 0);
  EXPECT_EQ(stitched[2], stitched[1]);
  arena.trim();
  EXPECT_EQ(arena.stats().reserved.current, 0);
}

TEST_P(StitchingArenas, ReuseWaitsForEveryStreamThatUsedTheBlock) {
  const Stream owner(device());
  const Stream other(device());
  for (const Stream& slow : {other, Stream::view(device())}) {
    StitchingArena arena(device(), 2 * kMiB);
    std::byte* first = arena.allocate(kKiB, owner.handle());
    arena.record_stream(first, slow.handle());
    device().delay(slow.handle(), 30ms);
    device().zero(first, kKiB, slow.handle());
    arena.free(first);
    const Array second = over(arena.allocate(kKiB, owner.handle()), kKiB);
    ASSERT_EQ(second.data(), first);
    write(second, 7, owner);
    device().synchronize();
    EXPECT_TRUE(holds(second, 7, owner));
  }
}

TEST_P(StitchingArenas, RefusesPastItsCap) {
  StitchingArena arena(device(), 64 * kMiB);
  arena.set_cap(4 * kMiB);
  EXPECT_EQ(arena.allocate(0, nullptr), nullptr);
  EXPECT_THROW(arena.allocate(4 * kMiB + 1, nullptr), OutOfMemory);
  EXPECT_THROW(arena.allocate(std::numeric_limits<Bytes>::max(), nullptr), OutOfMemory);
  EXPECT_NE(arena.allocate(4 * kMiB, nullptr), nullptr);
}

MEMPLAN_ON_BOTH_DEVICES(StitchingArenas);

}  // namespace
}  // namespace memplan::runtime
