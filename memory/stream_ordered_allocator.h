// A model of backend:cudaMallocAsync, which is the driver's stream-ordered pool.
#pragma once

#include <deque>
#include <map>

#include "memory/allocator.h"
#include "memory/free_ranges.h"
#include "memory/slots.h"

namespace memplan {

// The pool's placement is undocumented, so this follows what bench/record_async_pool.py shows of
// it. A request takes the best fit among its stream's recent frees. If none fits, all recent frees
// join the rest of one long range, and it takes the best fit there. Physical memory backs only the
// 32 MiB pages that blocks touch, and moves to the pages that need it.
class StreamOrderedAllocator final : public Allocator {
 public:
  static constexpr Bytes kPage = 32 * kMiB;
  // A page's memory can move only once the device has reached the free of its block. In training,
  // the device is about this many allocations behind the host.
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
  // Waits for the device, then gives back unused pages down to `keep` bytes.
  void trim_to(Bytes keep);
  [[nodiscard]] Bytes used_bytes() const { return stats_.allocated.current; }
  [[nodiscard]] Bytes free_bytes() const { return stats_.reserved.current - used_bytes(); }

 private:
  struct Block {
    Address address = 0;
    Bytes bytes = 0;
    StreamId stream = 0;
    std::int64_t freed_at = 0;  // how many allocations had been made by then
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
  std::vector<int> users_;  // how many blocks touch each page
  Bytes touched_ = 0;
  std::int64_t allocations_ = 0;
};

}  // namespace memplan
