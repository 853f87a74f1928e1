// The part that the two modes of PyTorch's native allocator share: rounding, a small and a large
// pool for each stream, best fit, and splitting and merging blocks. The modes differ only in how
// memory comes from the driver and goes back.
#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "memory/allocator.h"
#include "memory/best_fit_index.h"
#include "memory/slots.h"

namespace memplan {

class BlockAllocator : public Allocator {
 public:
  BlockAllocator(const AllocatorConfig& config, Driver driver);
  // It cannot be copied, because the pools point at `blocks_`.
  BlockAllocator(const BlockAllocator&) = delete;
  BlockAllocator& operator=(const BlockAllocator&) = delete;

  std::optional<Handle> allocate(Bytes bytes, StreamId stream, PrivatePool owner) final;
  void free(Handle handle) final;
  void record_stream(Handle handle, StreamId stream) final;
  void synchronize() final;
  void empty_cache() final;
  void release_pool(std::uint32_t number) final;
  void request_free(Handle handle) final;
  bool inherit(std::span<const SegmentChange> segments) final;
  std::optional<Handle> inherit(Address address, Bytes bytes, Address limit) final;
  [[nodiscard]] Address address(Handle handle) const final { return blocks_[handle].address; }
  [[nodiscard]] Bytes block_size(Handle handle) const final { return blocks_[handle].size; }
  [[nodiscard]] Bytes growth_for(Bytes bytes) const final { return segment_size(rounded(bytes)); }

 protected:
  static constexpr Handle kNone = ~Handle{0};
  static constexpr Bytes kMinBlock = 512;
  static constexpr Bytes kSmallLimit = kMiB;
  static constexpr Bytes kSmallSegment = 2 * kMiB;

  enum class State : std::uint8_t { kFree, kInUse, kUnmapped };

  struct alignas(64) Block {
    Address address = 0;
    Bytes size = 0;
    // In use: the bytes that were requested. Free: `large_searches_` when it became free, from
    // which garbage collection works out its age.
    std::int64_t requested_or_age = 0;
    std::uint32_t rank = 0;  // under TieBreak::kOldestSegment, its segment's number
    std::uint32_t pool = 0;
    Handle previous = kNone;  // neighbours within the segment
    Handle next = kNone;
    std::array<Handle, 2> links{};
    std::uint16_t bin = 0;
    State state = State::kFree;
    bool used_elsewhere = false;  // by another stream
    bool counts_as_allocated = false;
  };

  using PoolId = std::uint32_t;
  struct Pool {
    bool small = false;
    StreamId stream = 0;
    PrivatePool owner{};
    BestFitIndex<Slots<Block>> free;
  };

  // Makes a block that spans a real allocator's segment, or returns kNone. The caller adds it to
  // the free blocks.
  virtual Handle adopt(PoolId pool, const SegmentChange& segment) = 0;
  // Makes a block of at least `size` from new memory, or returns kNone. It is not yet in use, and
  // not among the free blocks.
  virtual Handle grow(PoolId pool, Bytes size) = 0;
  // Returns to the driver as much of this free block as it can take, which may be none.
  virtual void release(Handle handle) = 0;
  virtual void collect_garbage() {}
  // Releases free blocks of max_split_size or more. True if that made enough room to try again.
  virtual bool release_oversize(PoolId /*pool*/, Bytes /*size*/) { return false; }

  [[nodiscard]] Bytes segment_size(Bytes size) const;
  Handle new_segment(PoolId pool, Address address, Bytes size);
  // Counts memory taken from the driver, or given back if `change` is negative.
  void reserve(PoolId pool, Address address, Bytes change);
  // Cuts a block after `size` bytes and returns the upper part, which inherits the state.
  Handle split(Handle handle, Bytes size);
  // Joins the next block of the segment to this one.
  void absorb_next(Handle handle);
  void discard(Handle handle) { blocks_.remove(handle); }
  void add_free(Handle handle);
  void remove_free(Handle handle) { pools_[blocks_[handle].pool].free.erase(handle); }
  // The pool's free blocks of at least `least` bytes, in best-fit order.
  [[nodiscard]] std::vector<Handle> free_blocks(PoolId pool, Bytes least = 0) const;
  [[nodiscard]] bool is(Handle handle, State state) const {
    return handle != kNone && blocks_[handle].state == state;
  }

  AllocatorConfig config_;
  Driver driver_;
  Slots<Block> blocks_;
  std::vector<Pool> pools_;
  std::int64_t large_searches_ = 0;

 private:
  [[nodiscard]] Bytes rounded(Bytes bytes) const;
  [[nodiscard]] bool should_split(const Block& block, Bytes size) const;
  PoolId pool_for(bool small, StreamId stream, PrivatePool owner);
  [[nodiscard]] Handle choose(Handle best_fit) const;
  Handle take_new(PoolId pool, Bytes size);
  Handle borrow(PoolId pool, Bytes size);
  Handle hand_out(Handle handle, Bytes bytes);
  Handle take_cached(PoolId id, Bytes size);
  Handle grow_within_cap(PoolId pool, Bytes size);
  void complete_free(Handle handle);

  bool rounds_to_divisions_;
  std::map<std::tuple<std::uint32_t, StreamId, bool>, PoolId> pool_ids_;
  std::map<std::uint32_t, PrivatePool> live_pools_;
  std::map<Address, Handle> inherited_room_;  // free blocks, by their end
  std::vector<Handle> awaiting_streams_;
  std::uint32_t segments_made_ = 0;
};

}  // namespace memplan
