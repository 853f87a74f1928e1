// The placement policy of the runtime's Arena, which moves blocks rather than fail for
// fragmentation.
#pragma once

#include <utility>

#include "memory/allocator.h"
#include "memory/free_ranges.h"
#include "memory/slots.h"

namespace memplan {

// Best fit in one range of virtual memory that is mapped from offset 0 upward. It grows on demand,
// and slides its blocks together when it cannot grow. Addresses are offsets into the range.
class CompactingAllocator final : public Allocator {
 public:
  static constexpr Bytes kAlignment = 512;

  // A block that slides down: `to` is below `from`, and the old and new places may overlap.
  struct Move {
    Handle block = 0;
    Address from = 0;
    Address to = 0;
    Bytes size = 0;
  };

  explicit CompactingAllocator(Bytes capacity, Bytes page = 2 * kMiB)
      : capacity_(capacity), page_(page) {}

  std::optional<Handle> allocate(Bytes bytes, StreamId stream, PrivatePool pool) override;
  void free(Handle handle) override;
  // Gives back the free pages at the top.
  void empty_cache() override;
  [[nodiscard]] Address address(Handle handle) const override { return blocks_[handle].address; }
  [[nodiscard]] Bytes block_size(Handle handle) const override { return blocks_[handle].size; }
  [[nodiscard]] Bytes growth_for(Bytes bytes) const override { return round_up(bytes, page_); }

  // A pinned block never moves.
  void set_pinned(Handle handle, bool pinned) { blocks_[handle].pinned = pinned; }
  void compact() { apply(choose_moves()); }
  // The moves of the latest compaction, to be made in order. Each is returned once.
  std::vector<Move> take_moves() { return std::exchange(moves_, {}); }

 private:
  struct Block {
    Address address = 0;
    Bytes size = 0;  // 0 once freed
    Bytes requested = 0;
    bool pinned = false;
  };

  struct Compaction {
    std::vector<Move> moves;
    FreeRanges free;
  };

  std::optional<Address> place(FreeRanges& free, Bytes size);
  [[nodiscard]] Compaction choose_moves() const;
  void apply(Compaction compaction);

  Bytes capacity_;
  Bytes page_;
  Slots<Block> blocks_;
  FreeRanges free_;
  std::vector<Move> moves_;
};

}  // namespace memplan
