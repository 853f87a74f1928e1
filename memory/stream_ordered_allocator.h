#pragma once

#include <deque>
#include <map>

#include "memory/allocator.h"
#include "memory/free_ranges.h"
#include "memory/slots.h"

namespace memplan {

// backend:cudaMallocAsync, the driver's stream-ordered pool. Its placement is undocumented, and
// this is what bench/record_async_pool.py shows of it. A request takes the best fit among its
// stream's latest frees; failing that, those join the rest of one long range, and it takes the best
// fit there. Memory backs only the 32 MiB chunks that blocks touch, and moves to where it is
// needed.
class StreamOrderedAllocator final : public Allocator {
 public:
  static constexpr Bytes kChunk = 32 * kMiB;
  // A chunk can move only once the device has reached its free. In training, it is about this many
  // allocations behind the host.
  static constexpr std::int64_t kTrainingLag = 16;

  explicit StreamOrderedAllocator(Bytes capacity, std::int64_t lag = kTrainingLag);

  std::optional<Handle> allocate(Bytes bytes, StreamId stream, PrivatePool pool) override;
  void free(Handle handle) override;
  void synchronize() override;
  void empty_cache() override { trim_to(0); }
  [[nodiscard]] Address address(Handle handle) const override { return blocks_[handle].address; }
  [[nodiscard]] Bytes block_size(Handle handle) const override { return blocks_[handle].bytes; }
  [[nodiscard]] Bytes growth_for(Bytes bytes) const override { return bytes; }

  // What the pool may keep when the host waits for the device. PyTorch sets no limit.
  void set_release_threshold(Bytes bytes) { release_threshold_ = bytes; }
  // Waits for the device, then gives back unused chunks down to `keep` bytes.
  void trim_to(Bytes keep);
  [[nodiscard]] Bytes used_bytes() const { return stats_.allocated.current; }
  [[nodiscard]] Bytes free_bytes() const { return stats_.reserved.current - used_bytes(); }

 private:
  struct Block {
    Address address = 0;
    Bytes bytes = 0;
    StreamId stream = 0;
    std::int64_t freed_at = 0;  // in allocations
  };

  void touch(const Block& block, int change);
  void complete_frees_before(std::int64_t allocation);
  void merge_recent(FreeRanges& recent);
  void count(Bytes change);

  Bytes capacity_;
  std::int64_t lag_;
  Bytes release_threshold_ = kUnlimited;
  Slots<Block> blocks_;
  FreeRanges free_;
  std::map<StreamId, FreeRanges> recent_;
  std::deque<Block> in_flight_;
  std::vector<int> users_;  // by chunk
  Bytes touched_ = 0;
  std::int64_t allocations_ = 0;
};

}  // namespace memplan
