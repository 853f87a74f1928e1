#include "memory/block_allocator.h"

#include <bit>
#include <cstdlib>
#include <utility>

namespace memplan {

BlockAllocator::BlockAllocator(const AllocatorConfig& config, Driver driver)
    : config_(config),
      driver_(std::move(driver)),
      rounds_to_divisions_(std::ranges::max(config.roundup_divisions) > 1) {}

std::optional<Allocator::Handle> BlockAllocator::allocate(Bytes bytes, StreamId stream,
                                                          PrivatePool owner) {
  // PyTorch treats an allocation in a private pool as one in a graph capture: it never waits.
  if (owner.number != 0) {
    live_pools_.try_emplace(owner.number, owner);
  } else if (config_.stream_timing == StreamTiming::kAtNextAllocation) {
    synchronize();
  }
  const Bytes size = rounded(bytes);
  const Pool pool{size <= kSmallLimit, stream, owner};
  Handle handle = take_cached(pool, size);
  if (handle == kNone) handle = take_new(pool, size);
  if (handle == kNone) return std::nullopt;
  if (!blocks_[handle].pool.owner.unsplit && should_split(blocks_[handle], size)) {
    add_free(split(handle, size));
  }
  return hand_out(handle, bytes);
}

Allocator::Handle BlockAllocator::take_new(Pool pool, Bytes size) {
  collect_garbage();
  Handle handle = grow_within_cap(pool, size);
  if (handle == kNone && pool.owner.number == 0) handle = borrow(pool, size);
  if (handle == kNone && release_oversize(pool, size)) handle = grow_within_cap(pool, size);
  if (handle == kNone && pool.owner.number == 0) {
    empty_cache();
    ++stats_.retries;
    handle = grow_within_cap(pool, size);
  }
  return handle;
}

Allocator::Handle BlockAllocator::borrow(Pool pool, Bytes size) {
  for (const auto& [number, owner] : live_pools_) {
    const Handle handle = owner.lends ? take_cached({pool.small, pool.stream, owner}, size) : kNone;
    if (handle != kNone) return handle;
  }
  return kNone;
}

Allocator::Handle BlockAllocator::hand_out(Handle handle, Bytes bytes) {
  Block& block = blocks_[handle];
  block.state = State::kInUse;
  block.requested = bytes;
  block.counts_as_allocated = true;
  stats_.requested.add(bytes);
  stats_.allocated.add(block.size);
  stats_.active.add(block.size);
  return handle;
}

void BlockAllocator::request_free(Handle handle) {
  Block& block = blocks_[handle];
  if (std::exchange(block.counts_as_allocated, false)) stats_.allocated.add(-block.size);
}

void BlockAllocator::free(Handle handle) {
  request_free(handle);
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
  for (const FreeEntry& entry : free_.items()) {
    if (!live_pools_.contains(blocks_[entry.handle].pool.owner.number)) release(entry.handle);
  }
}

void BlockAllocator::release_pool(std::uint32_t number) {
  if (live_pools_.erase(number) == 0) return;
  for (const FreeEntry& entry : free_.items()) {
    if (blocks_[entry.handle].pool.owner.number == number) release(entry.handle);
  }
}

bool BlockAllocator::inherit(std::span<const SegmentChange> segments) {
  // Private pools may be of the other kind.
  const auto is_ours = [&](const auto& s) { return s.expandable == config_.expandable_segments; };
  if (std::ranges::none_of(segments, is_ours)) return false;
  Address end = 0;
  for (const SegmentChange& segment : segments) {
    if (segment.address < end || !is_ours(segment)) continue;
    const Pool pool{segment.small, segment.stream, {.number = segment.pool}};
    const Handle handle = adopt(pool, segment);
    if (handle == kNone) continue;
    if (segment.pool != 0) live_pools_.try_emplace(segment.pool, pool.owner);
    end = segment.address + segment.bytes;
    reserve(pool, segment.address, segment.bytes);
    add_free(handle);
    inherited_room_[end] = handle;
  }
  return true;
}

std::optional<Allocator::Handle> BlockAllocator::inherit(Address address, Bytes bytes,
                                                         Address limit) {
  const auto room = inherited_room_.upper_bound(address);
  if (room == inherited_room_.end()) return std::nullopt;
  auto& [end, handle] = *room;
  Bytes size = rounded(bytes);
  if (address < blocks_[handle].address || address + size > end) return std::nullopt;

  Handle taken = handle;
  remove_free(taken);
  if (address > blocks_[handle].address) {
    taken = split(handle, address - blocks_[handle].address);
    add_free(handle);
  }
  // A remainder that was too small to split off belongs to the block.
  Block whole = blocks_[taken];
  whole.size = std::clamp(limit - address, size, whole.size);
  if (!should_split(whole, size) && size < config_.max_split_size) size = whole.size;
  if (address + size < end) {
    handle = split(taken, size);
    add_free(handle);
  } else {
    inherited_room_.erase(room);
  }
  return hand_out(taken, bytes);
}

Bytes BlockAllocator::rounded(Bytes bytes) const {
  if (!rounds_to_divisions_) return round_up(bytes, kMinBlock);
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

Allocator::Handle BlockAllocator::new_segment(Pool pool, Address address, Bytes size) {
  return blocks_.add({.address = address, .size = size, .pool = pool, .segment = ++segments_made_});
}

void BlockAllocator::reserve(Pool pool, Address address, Bytes change) {
  stats_.reserved.add(change);
  if (journal_ == nullptr) return;
  journal_->push_back({.address = address,
                       .bytes = std::abs(change),
                       .stream = pool.stream,
                       .pool = pool.owner.number,
                       .released = change < 0,
                       .small = pool.small,
                       .expandable = config_.expandable_segments});
}

Allocator::Handle BlockAllocator::take_cached(Pool pool, Bytes size) {
  if (!pool.small && pool.owner.number == 0) ++large_searches_;
  auto position = free_.lower_bound({.pool = pool.key(), .size = size});
  if (free_.at(position) == nullptr || free_.at(position)->pool != pool.key()) return kNone;
  position = choose(position);
  const FreeEntry found = *free_.at(position);
  const Bytes too_large = size < config_.max_split_size ? config_.max_split_size
                                                        : size + config_.max_non_split_rounding;
  if (found.size >= too_large) return kNone;
  free_.erase(position);
  return found.handle;
}

Allocator::Handle BlockAllocator::grow_within_cap(Pool pool, Bytes size) {
  return stats_.reserved.current + segment_size(size) > cap_ ? kNone : grow(pool, size);
}

Allocator::Handle BlockAllocator::split(Handle handle, Bytes size) {
  Block upper = blocks_[handle];
  upper.address += size;
  upper.size -= size;
  upper.previous = handle;
  const Handle upper_handle = blocks_.add(upper);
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
