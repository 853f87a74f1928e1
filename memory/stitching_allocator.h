// The placement policy of the arena that backs torch's tensors. Kernels hold raw pointers to those,
// so no block may move. It compacts the free space instead, by mapping scattered pages side by
// side.
#pragma once

#include "memory/allocator.h"
#include "memory/free_ranges.h"
#include "memory/slots.h"

namespace memplan {

// Best fit in one pool of pages. A request that fits no gap is stitched together from the whole
// pages in the gaps, and the pool grows only by what those lack. So a block's place depends on
// neither the cap nor timing. Addresses are offsets into the pool.
class StitchingAllocator final : public Allocator {
 public:
  static constexpr Bytes kAlignment = 512;
  static constexpr Bytes kPage = 2 * kMiB;
  using Pieces = std::vector<FreeRanges::Range>;

  explicit StitchingAllocator(Bytes capacity) : capacity_(capacity) {}

  std::optional<Handle> allocate(Bytes bytes, StreamId stream, PrivatePool pool) override;
  void free(Handle handle) override;
  // Gives back the free pages at the top.
  void empty_cache() override;
  [[nodiscard]] Address address(Handle handle) const override { return pieces(handle)[0].first; }
  [[nodiscard]] Bytes block_size(Handle handle) const override {
    return round_up(blocks_[handle].requested, kAlignment);
  }
  [[nodiscard]] Bytes growth_for(Bytes bytes) const override { return round_up(bytes, kPage); }

  // If there are several, each starts on a page, and all but the last end on one.
  [[nodiscard]] const Pieces& pieces(Handle handle) const { return blocks_[handle].pieces; }

 private:
  struct Block {
    Pieces pieces;
    Bytes requested = 0;
  };

  [[nodiscard]] Pieces whole_pages() const;
  bool grow_for(Bytes size);
  Pieces stitch(Bytes size);

  Bytes capacity_;
  Slots<Block> blocks_;
  FreeRanges free_;
};

}  // namespace memplan
