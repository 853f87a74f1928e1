#pragma once

#include "memory/block_allocator.h"

namespace memplan {

// PyTorch's default: segments from cudaMalloc, which never merge and go back only when wholly free.
class CachingAllocator final : public BlockAllocator {
 public:
  using BlockAllocator::BlockAllocator;

 private:
  Handle grow(Pool pool, Bytes size) override;
  Handle adopt(Pool pool, const SegmentChange& segment) override {
    return new_segment(pool, segment.address, segment.bytes);
  }
  void release(Handle handle) override;
  [[nodiscard]] bool should_split(const Block& block, Bytes size) const override;
  void collect_garbage() override;
  bool release_oversize(Pool pool, Bytes size) override;

  [[nodiscard]] bool is_whole_segment(Handle handle) const {
    return blocks_[handle].previous == kNone && blocks_[handle].next == kNone;
  }
};

}  // namespace memplan
