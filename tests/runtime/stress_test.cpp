#include <future>
#include <random>

#include "runtime/arena.h"
#include "runtime/chunk_store.h"
#include "runtime/pinned_pool.h"
#include "tests/runtime/on_device.h"

namespace memplan::runtime {
namespace {

constexpr Bytes kChunk = 2048;
constexpr std::size_t kChunks = 8;

// Random work on three streams, with delays. It knows what every array and chunk should hold.
class Program {
 public:
  Program(Device& device, std::shared_ptr<Arena> arena, std::uint64_t seed)
      : device_(device),
        arena_(std::move(arena)),
        random_(seed),
        streams_{Stream(device), Stream(device), Stream(device)},
        store_(device, kChunk, kChunks, allocate_gpu(device, 3 * kChunk)) {
    for (std::size_t chunk = 0; chunk < kChunks; ++chunk)
      zero(store_.on_host(chunk), kChunk, streams_[0]);
    if (seed % 2 == 0) store_.set_order({0, 1, 2, 3, 4, 5, 6, 7, 6, 5, 4, 3, 2, 1}, 2);
  }

  void step() {
    const Stream& stream = streams_.at(random_() % 3);
    const std::uint64_t draw = random_() % 100;
    if (draw < 4) {
      const Stream& slowed = draw == 0   ? store_.load_stream()
                             : draw == 1 ? store_.store_stream()
                                         : stream;
      device_.delay(slowed.handle(), std::chrono::microseconds(random_() % 300));
    } else if (draw < 30) {
      use_chunk(stream);
    } else if (live_.size() < 4 + random_() % 30) {
      add(stream);
    } else {
      use_array(stream, draw);
    }
  }

 private:
  struct Live {
    Array array;
    std::uint64_t stamp;
  };

  Array allocate(Bytes bytes, const Stream& stream) {
    const std::uint64_t kind = random_() % 8;
    if (kind >= 4) return {device_, {bytes}, kBytes, arena_->allocate(bytes)};
    // Pinning is slow, so most of that kind come from the pool.
    const bool pooled = kind == 2 && random_() % 16 != 0;
    return BufferManager(stream).allocate(
        pooled ? MemoryKind::kPinnedPool : static_cast<MemoryKind>(kind), {bytes}, kBytes);
  }

  void add(const Stream& stream) {
    live_.push_back({allocate(static_cast<Bytes>(random_() % 6000), stream), random_()});
    write(live_.back().array, live_.back().stamp, stream);
  }

  void use_array(const Stream& stream, std::uint64_t draw) {
    std::swap(live_[random_() % live_.size()], live_.back());
    Live& chosen = live_.back();
    if (draw < 55) {
      live_.pop_back();
    } else if (draw < 75) {
      const Array copy = allocate(chosen.array.nbytes(), stream);
      copy.copy_from(chosen.array, stream);
      chosen.array = copy;
    } else if (draw < 78) {
      chosen.array.zero(stream);
      chosen.stamp = 0;
    } else if (draw < 80) {
      arena_->trim(true);
    } else {
      ASSERT_TRUE(holds(chosen.array, chosen.stamp, stream));
    }
  }

  void use_chunk(const Stream& stream) {
    const std::size_t chunk = random_() % kChunks;
    const std::uint64_t draw = random_() % 10;
    if (draw == 0) {
      store_.prefetch(chunk);
    } else if (draw == 1) {
      ASSERT_TRUE(
          holds({device_, {kChunk}, kBytes, store_.on_host(chunk)}, stamps_.at(chunk), stream));
    } else {
      std::byte* data = store_.slot_data(store_.acquire(chunk, stream));
      const Array slot(device_, {kChunk}, kBytes, fixed_memory(MemoryKind::kGpu, data, kChunk, {}));
      if (draw < 6) {
        write(slot, stamps_.at(chunk) = random_(), stream);
      } else {
        live_.push_back(
            {BufferManager(stream).copy_from(slot, MemoryKind::kGpu), stamps_.at(chunk)});
      }
      store_.release(chunk, stream, draw < 6);
    }
  }

  Device& device_;
  std::shared_ptr<Arena> arena_;
  std::mt19937_64 random_;
  std::array<Stream, 3> streams_;
  ChunkStore store_;
  std::array<std::uint64_t, kChunks> stamps_{};
  std::vector<Live> live_;
};

class Stress : public OnDevice {};

TEST_P(Stress, AHundredThousandOperationsLoseNoByteAndLeakNothing) {
  const auto arena = std::make_shared<Arena>(device(), 4 * kMiB);
  const auto run = [&](std::uint64_t seed) {
    Program program(device(), arena, seed);
    for (int i = 0; i < 50'000 && !HasFailure(); ++i) program.step();
  };
  auto other = std::async(std::launch::async, run, 1);
  run(2);
  other.get();
  device().synchronize();
  EXPECT_EQ(arena->usage().used, 0);
  EXPECT_EQ(device().pool_usage().used, 0);
  shared_pinned_pool(device())->trim();
  EXPECT_EQ(shared_pinned_pool(device())->usage().reserved, 0);
}

TEST_P(Stress, AChunkStoreEvictsTheChunkNeededLast) {
  const Stream stream(device());
  ChunkStore store(device(), kChunk, 6, allocate_gpu(device(), 3 * kChunk));
  const std::vector<std::size_t> order{0, 1, 2, 3, 4, 5, 4, 3, 2, 1};
  store.set_order(order, 1);
  std::int64_t warm = 0;
  for (int round = 0; round < 3; ++round) {
    warm = store.traffic().loads;
    for (const std::size_t chunk : order) {
      EXPECT_TRUE(round == 0 || store.is_resident(chunk));
      store.acquire(chunk, stream);
      store.release(chunk, stream, false);
    }
  }
  EXPECT_EQ(store.traffic().loads - warm, 6);
  EXPECT_EQ(store.traffic().write_backs, 0);
}

TEST_P(Stress, AChunkStoreThatPrefetchesWritesBackBeforeItEvicts) {
  const Stream stream(device());
  ChunkStore store(device(), kChunk, 6, allocate_gpu(device(), 4 * kChunk));
  store.set_order({0, 1, 2, 3, 4, 5}, 1);
  for (const std::size_t chunk : {0, 0, 1}) {
    EXPECT_EQ(store.traffic().write_backs, 0);
    store.acquire(chunk, stream);
    store.release(chunk, stream, chunk == 0);
  }
  EXPECT_TRUE(store.is_resident(0));
  EXPECT_EQ(store.traffic().write_backs, 1);
  store.evict(0);
  EXPECT_EQ(store.traffic().write_backs, 1);
}

MEMPLAN_ON_BOTH_DEVICES(Stress);

}  // namespace
}  // namespace memplan::runtime
