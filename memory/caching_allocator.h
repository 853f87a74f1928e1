// A model of PyTorch's default allocator. Its segments come from cudaMalloc, never merge, and go
// back to the driver only when they are wholly free.
#pragma once

#include "memory/block_allocator.h"

namespace memplan {

class CachingAllocator final : public BlockAllocator {
 public:
  using BlockAllocator::BlockAllocator;

 private:
  Handle grow(PoolId pool, Bytes size) override;
  Handle adopt(PoolId pool, const SegmentChange& segment) override {
    return new_segment(pool, segment.address, segment.bytes);
  }
  void release(Handle handle) override;
  void collect_garbage() override;
  bool release_oversize(PoolId pool, Bytes size) override;

  [[nodiscard]] bool is_whole_segment(Handle handle) const {
    return blocks_[handle].previous == kNone && blocks_[handle].next == kNone;
  }
};

}  // namespace memplan
