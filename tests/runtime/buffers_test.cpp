#include "runtime/pinned_pool.h"
#include "tests/runtime/on_device.h"

namespace memplan::runtime {
namespace {

using namespace std::chrono_literals;

class Buffers : public OnDevice {};

TEST_P(Buffers, CastsAreChecked) {
  const BufferManager manager{Stream(device())};
  const Array pointers = manager.allocate(MemoryKind::kCpu, {3}, element_type<float*>());
  EXPECT_EQ(pointers.as<int*>().size(), 3);
  EXPECT_THROW((void)pointers.as<std::int64_t>(), BadInput);
  const Array halves = manager.allocate(MemoryKind::kGpu, {2, 6}, element_type<Half>());
  EXPECT_EQ(halves.as<const Half>().size(), 12);
  EXPECT_THROW((void)halves.as<BFloat16>(), BadInput);
  EXPECT_THROW(manager.copy(pointers, halves), BadInput);
}

TEST_P(Buffers, ThePoolsFiguresAddUp) {
  const BufferManager manager(Stream(device()), true);
  const auto usage = [&] {
    manager.stream().synchronize();
    const PoolUsage now = manager.pool_usage();
    EXPECT_GE(now.free(), 0);
    return now;
  };
  for (Bytes first = 1; first <= 32 * kMiB; first *= 2) {
    for (Bytes second = 1; second <= 32 * kMiB; second *= 2) {
      const Bytes before = usage().used;
      Array a = manager.allocate(MemoryKind::kGpu, {first}, kBytes);
      const PoolUsage with_one = usage();
      Array b = manager.allocate(MemoryKind::kGpu, {second}, kBytes);
      const PoolUsage with_both = usage();
      ASSERT_GE(with_both.used, before + first + second);
      b.free();
      ASSERT_EQ(usage().used, with_one.used);
      ASSERT_LE(usage().reserved, with_both.reserved);
      manager.trim_pool_to(0);
      ASSERT_LE(usage().reserved, with_both.reserved);
      a.free();
      ASSERT_EQ(usage().used, before);
    }
  }
  manager.trim_pool_to(0);
  EXPECT_EQ(usage().reserved, 0);
}

TEST_P(Buffers, ThePinnedPoolWastesLittleAndWaitsForCopies) {
  const auto pool = std::make_shared<PinnedPool>(device());
  const Bytes large = 11 * kMiB + 1;
  pool->allocate(large);
  EXPECT_LE(pool->usage().reserved, large + large / 100);

  const Stream stream(device());
  const Array target = BufferManager(stream).allocate(MemoryKind::kGpu, {4096}, kBytes);
  for (std::uint64_t stamp = 1; stamp <= 2; ++stamp) {
    const Array source(device(), {4096}, kBytes, pool->allocate(4096));
    fill(source.as<std::uint8_t>(), stamp);
    device().delay(stream.handle(), 30ms);
    if (stamp == 1) target.copy_from(source, stream);
  }
  EXPECT_TRUE(holds(target, 1, stream));
  pool->trim();
  EXPECT_EQ(pool->usage().reserved, 0);
}

TEST_P(Buffers, RunningOutHasItsOwnError) {
  if (GetParam()) {
    EXPECT_THROW(allocate_gpu(device(), 4096 * kGiB), OutOfMemory);
  }
  EXPECT_THROW(allocate_gpu(device(), -1), BadInput);
}

MEMPLAN_ON_BOTH_DEVICES(Buffers);

}  // namespace
}  // namespace memplan::runtime
