#pragma once

#include <map>

#include "memory/block_allocator.h"

namespace memplan {

// expandable_segments:True. A pool is one long range of addresses, with pages mapped as needed.
// PyTorch opens a second range when one of 9/8 of the card is too fragmented; here it has no end.
class ExpandableAllocator final : public BlockAllocator {
 public:
  using BlockAllocator::BlockAllocator;

 private:
  FreeSet::Position choose(FreeSet::Position best_fit) override;
  Handle adopt(Pool pool, const SegmentChange& segment) override;
  Handle grow(Pool pool, Bytes size) override;
  void release(Handle handle) override;
  [[nodiscard]] bool should_split(const Block& block, Bytes size) const override {
    return block.size - size >= kMinBlock;
  }

  [[nodiscard]] Bytes page_size(Pool pool) const {
    return pool.small ? kSmallSegment : config_.large_segment_size;
  }
  // The first block of the lowest run of free and unmapped blocks that can hold `size`.
  Handle find_room(Pool pool, Bytes size);
  void open_range(Pool pool, Address base);
  void add_unmapped(Handle handle);
  void remove_unmapped(Handle handle);

  struct Range {
    Address base = 0;
    std::map<Address, Handle> unmapped;
  };
  std::map<std::uint64_t, Range> ranges_;  // by pool
};

}  // namespace memplan
