#pragma once

#include <map>
#include <vector>

#include "memory/allocator.h"
#include "memory/slots.h"
#include "memory/sorted_set.h"

namespace memplan {

// What PyTorch's two native modes share: rounding, two pools a stream, best fit, split and merge.
// They differ in how memory comes from the driver and goes back.
class BlockAllocator : public Allocator {
 public:
  BlockAllocator(const AllocatorConfig& config, Driver driver);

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

  struct Pool {
    bool small = false;
    StreamId stream = 0;
    PrivatePool owner{};

    [[nodiscard]] std::uint64_t key() const {
      return (std::uint64_t{owner.number} << 33U) | (std::uint64_t{stream} << 1U) | (small ? 1 : 0);
    }
  };

  struct Block {
    Address address = 0;
    Bytes size = 0;
    Bytes requested = 0;
    Pool pool{};
    std::int64_t segment = 0;   // counts up as segments are made
    std::int64_t freed_at = 0;  // the large pool's search count when it became free
    Handle previous = kNone;    // neighbours within the segment
    Handle next = kNone;
    State state = State::kFree;
    bool used_elsewhere = false;  // by another stream
    bool counts_as_allocated = false;
  };

  // In best-fit order.
  struct FreeEntry {
    std::uint64_t pool = 0;
    Bytes size = 0;
    std::int64_t rank = 0;
    Address address = 0;
    Handle handle = 0;

    bool operator<(const FreeEntry& other) const {
      if (pool != other.pool) return pool < other.pool;
      if (size != other.size) return size < other.size;
      if (rank != other.rank) return rank < other.rank;
      return address != other.address ? address < other.address : handle < other.handle;
    }
  };
  using FreeSet = SortedSet<FreeEntry>;

  // Moves on from the best fit, if the mode prefers another cached block.
  virtual FreeSet::Position choose(FreeSet::Position best_fit) { return best_fit; }
  // A free block over a real allocator's segment, not in the free set; or kNone.
  virtual Handle adopt(Pool pool, const SegmentChange& segment) = 0;
  // A free block of at least `size` from new memory, not in the free set; or kNone.
  virtual Handle grow(Pool pool, Bytes size) = 0;
  // Returns to the driver what this free block can give, if anything.
  virtual void release(Handle handle) = 0;
  [[nodiscard]] virtual bool should_split(const Block& block, Bytes size) const = 0;
  virtual void collect_garbage() {}
  // Whether releasing oversize blocks made enough room to ask the driver again.
  virtual bool release_oversize(Pool /*pool*/, Bytes /*size*/) { return false; }

  [[nodiscard]] Bytes segment_size(Bytes size) const;
  Handle new_segment(Pool pool, Address address, Bytes size);
  // Counts memory taken from the driver, or given back if `change` is negative.
  void reserve(Pool pool, Address address, Bytes change);
  // Cuts a block after `size` bytes and returns the upper part, which inherits the state.
  Handle split(Handle handle, Bytes size);
  // Joins the next block of the segment to this one.
  void absorb_next(Handle handle);
  void discard(Handle handle) { blocks_.remove(handle); }
  void add_free(Handle handle);
  void remove_free(Handle handle) { free_.erase(entry_of(handle)); }
  [[nodiscard]] bool is(Handle handle, State state) const {
    return handle != kNone && blocks_[handle].state == state;
  }

  AllocatorConfig config_;
  Driver driver_;
  Slots<Block> blocks_;
  FreeSet free_;
  std::int64_t large_searches_ = 0;

 private:
  [[nodiscard]] Bytes rounded(Bytes bytes) const;
  [[nodiscard]] FreeEntry entry_of(Handle handle) const;
  Handle take_new(Pool pool, Bytes size);
  Handle borrow(Pool pool, Bytes size);
  Handle hand_out(Handle handle, Bytes bytes);
  Handle take_cached(Pool pool, Bytes size);
  Handle grow_within_cap(Pool pool, Bytes size);
  void complete_free(Handle handle);

  bool rounds_to_divisions_;
  std::map<std::uint32_t, PrivatePool> live_pools_;
  std::map<Address, Handle> inherited_room_;  // free blocks, by their end
  std::vector<Handle> awaiting_streams_;
  std::int64_t segments_made_ = 0;
};

}  // namespace memplan
