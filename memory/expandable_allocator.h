// A model of PyTorch's allocator under expandable_segments:True. Each pool is one long range of
// addresses, whose pages are mapped as they are needed.
#pragma once

#include <map>

#include "memory/block_allocator.h"

namespace memplan {

// PyTorch's range is 9/8 of the card's memory, and it opens a second if that gets too fragmented.
// The model has a single range of 32 TiB instead.
class ExpandableAllocator final : public BlockAllocator {
 public:
  using BlockAllocator::BlockAllocator;

 private:
  Handle adopt(PoolId pool, const SegmentChange& segment) override;
  Handle grow(PoolId pool, Bytes size) override;
  void release(Handle handle) override;

  [[nodiscard]] Bytes page_size(PoolId pool) const {
    return pools_[pool].small ? kSmallSegment : config_.large_segment_size;
  }
  // The first block of the lowest run of free and unmapped blocks that can hold `size`.
  Handle find_room(PoolId pool, Bytes size);
  void open_range(PoolId pool, Address base);
  void add_unmapped(Handle handle);
  void remove_unmapped(Handle handle);

  struct Range {
    Address base = 0;
    std::map<Address, Handle> unmapped;
  };
  std::map<PoolId, Range> ranges_;
};

}  // namespace memplan
