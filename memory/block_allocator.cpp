#include "memory/block_allocator.h"

#include <bit>
#include <utility>

namespace memplan {

BlockAllocator::BlockAllocator(const AllocatorConfig& config, Driver driver)
    : config_(config), driver_(std::move(driver)) {}

std::optional<Allocator::Handle> BlockAllocator::allocate(Bytes bytes, StreamId stream) {
  if (config_.stream_timing == StreamTiming::kAtNextAllocation) synchronize();
  const Bytes size = rounded(bytes);
  const Pool pool{size <= kSmallLimit, stream};

  Handle handle = take_cached(pool, size);
  if (handle == kNone) {
    collect_garbage();
    handle = grow_within_cap(pool, size);
  }
  if (handle == kNone && release_oversize(pool, size)) handle = grow_within_cap(pool, size);
  if (handle == kNone) {
    empty_cache();
    ++stats_.retries;
    handle = grow_within_cap(pool, size);
  }
  if (handle == kNone) return std::nullopt;

  if (should_split(blocks_[handle], size)) add_free(split(handle, size));
  Block& block = blocks_[handle];
  block.state = State::kInUse;
  block.requested = bytes;
  stats_.requested.add(bytes);
  stats_.allocated.add(block.size);
  stats_.active.add(block.size);
  return handle;
}

void BlockAllocator::free(Handle handle) {
  stats_.allocated.add(-blocks_[handle].size);
  if (std::exchange(blocks_[handle].used_elsewhere, false)) {
    awaiting_streams_.push_back(handle);
  } else {
    complete_free(handle);
  }
}

void BlockAllocator::record_stream(Handle handle, StreamId stream) {
  if (stream != blocks_[handle].pool.stream) blocks_[handle].used_elsewhere = true;
}

void BlockAllocator::synchronize() {
  for (const Handle handle : awaiting_streams_) complete_free(handle);
  awaiting_streams_.clear();
}

void BlockAllocator::empty_cache() {
  synchronize();
  for (const FreeEntry& entry : std::vector(free_.begin(), free_.end())) release(entry.handle);
}

Bytes BlockAllocator::rounded(Bytes bytes) const {
  const auto floor = std::bit_floor(static_cast<std::uint64_t>(bytes));
  const int index = std::clamp(std::countr_zero(floor) - 20, 0, 15);
  const Bytes divisions = config_.roundup_divisions.at(static_cast<std::size_t>(index));
  if (divisions > 1 && bytes > kMinBlock * divisions) {
    return round_up(bytes, static_cast<Bytes>(floor) / divisions);
  }
  return round_up(bytes, kMinBlock);
}

Bytes BlockAllocator::segment_size(Bytes size) const {
  if (size <= kSmallLimit) return kSmallSegment;
  return size < 10 * kMiB ? config_.large_segment_size : round_up(size, 2 * kMiB);
}

BlockAllocator::FreeEntry BlockAllocator::entry_of(Handle handle) const {
  const Block& block = blocks_[handle];
  const std::int64_t rank = config_.tie_break == TieBreak::kOldestSegment ? block.segment : 0;
  return {block.pool.key(), block.size, rank, block.address, handle};
}

Allocator::Handle BlockAllocator::store(const Block& block) {
  if (spare_handles_.empty()) {
    blocks_.push_back(block);
    return static_cast<Handle>(blocks_.size() - 1);
  }
  const Handle handle = spare_handles_.back();
  spare_handles_.pop_back();
  blocks_[handle] = block;
  return handle;
}

Allocator::Handle BlockAllocator::new_segment(Pool pool, Bytes size) {
  return store(
      {.address = driver_.place(size), .size = size, .pool = pool, .segment = ++segments_made_});
}

Allocator::Handle BlockAllocator::take_cached(Pool pool, Bytes size) {
  if (!pool.small) ++large_searches_;
  auto found = free_.lower_bound({.pool = pool.key(), .size = size});
  if (found == free_.end() || found->pool != pool.key()) return kNone;
  found = choose(found);
  const Bytes too_large = size < config_.max_split_size ? config_.max_split_size
                                                        : size + config_.max_non_split_rounding;
  if (found->size >= too_large) return kNone;
  const Handle handle = found->handle;
  free_.erase(found);
  return handle;
}

Allocator::Handle BlockAllocator::grow_within_cap(Pool pool, Bytes size) {
  return stats_.reserved.current + segment_size(size) > cap_ ? kNone : grow(pool, size);
}

Allocator::Handle BlockAllocator::split(Handle handle, Bytes size) {
  Block upper = blocks_[handle];
  upper.address += size;
  upper.size -= size;
  upper.previous = handle;
  const Handle upper_handle = store(upper);
  if (upper.next != kNone) blocks_[upper.next].previous = upper_handle;
  blocks_[handle].size = size;
  blocks_[handle].next = upper_handle;
  return upper_handle;
}

void BlockAllocator::absorb_next(Handle handle) {
  Block& block = blocks_[handle];
  const Handle absorbed = block.next;
  block.size += blocks_[absorbed].size;
  block.next = blocks_[absorbed].next;
  if (block.next != kNone) blocks_[block.next].previous = handle;
  discard(absorbed);
}

void BlockAllocator::add_free(Handle handle) {
  blocks_[handle].state = State::kFree;
  blocks_[handle].freed_at = large_searches_;
  free_.insert(entry_of(handle));
}

void BlockAllocator::complete_free(Handle handle) {
  stats_.requested.add(-blocks_[handle].requested);
  stats_.active.add(-blocks_[handle].size);
  if (const Handle next = blocks_[handle].next; is(next, State::kFree)) {
    remove_free(next);
    absorb_next(handle);
  }
  if (const Handle previous = blocks_[handle].previous; is(previous, State::kFree)) {
    remove_free(previous);
    absorb_next(previous);
    handle = previous;
  }
  add_free(handle);
}

}  // namespace memplan
