#include "runtime/arena.h"

#include "tests/runtime/on_device.h"

namespace memplan::runtime {
namespace {

class Arenas : public OnDevice {
 protected:
  Array take(const std::shared_ptr<Arena>& arena, Bytes bytes) {
    return {device(), {bytes}, kBytes, arena->allocate(bytes)};
  }
};

TEST_P(Arenas, CompactsWhenItCannotGrow) {
  const Bytes unit = GetParam() ? 1'000'000'000 : 1'000'000;
  const Stream stream(device());
  const auto arena = std::make_shared<Arena>(device(), 32 * unit, true);
  CompactingAllocator model(32 * unit, arena->page());
  std::vector<Array> blocks;
  for (const Bytes size : {6, 11, 1, 10}) {
    blocks.push_back(take(arena, size * unit));
    model.allocate(size * unit, 0, {});
  }
  // In pieces, so that the test needs little host memory.
  const auto piece = [&](Bytes i) {
    std::byte* data = blocks[1].data() + i * (unit / 4);
    return Array(device(), {unit / 4}, kBytes, fixed_memory(MemoryKind::kGpu, data, unit / 4, {}));
  };
  for (Bytes i = 0; i < 44; ++i) write(piece(i), static_cast<std::uint64_t>(i + 1), stream);
  const std::byte* before = blocks[1].data();
  for (const Allocator::Handle freed : {0U, 3U}) {
    blocks[freed].free();
    model.free(freed);
  }
  const Array large = take(arena, 17 * unit);
  model.allocate(17 * unit, 0, {});

  EXPECT_LT(blocks[1].data(), before);
  for (Bytes i = 0; i < 44; ++i)
    ASSERT_TRUE(holds(piece(i), static_cast<std::uint64_t>(i + 1), stream));
  EXPECT_EQ(arena->usage().reserved, model.stats().reserved.current);
  EXPECT_EQ(arena->log().back().moved, round_up(11 * unit, 512) + round_up(unit, 512));
}

TEST_P(Arenas, ALockedBlockStaysAndPagesGoBack) {
  const Stream stream(device());
  const auto arena = std::make_shared<Arena>(device(), 32 * kMiB);
  Array gap = take(arena, 512);
  Array kept = take(arena, 20 * kMiB);
  write(kept, 7, stream);
  gap.free();
  {
    const Locked exported(kept.memory());
    EXPECT_THROW(arena->allocate(12 * kMiB), OutOfMemory);
    EXPECT_EQ(kept.data(), exported.data());
  }
  arena->allocate(12 * kMiB);
  EXPECT_TRUE(holds(kept, 7, stream));
  arena->trim(false);
  EXPECT_EQ(arena->usage().reserved, 20 * kMiB);
  kept.free();
  arena->trim(false);
  EXPECT_EQ(arena->usage().reserved, 0);
}

MEMPLAN_ON_BOTH_DEVICES(Arenas);

}  // namespace
}  // namespace memplan::runtime
