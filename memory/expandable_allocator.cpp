#include "memory/expandable_allocator.h"

namespace memplan {
namespace {

constexpr Bytes kExpandableRangeSize = 2 * kMaxAllocation;

}  // namespace

void ExpandableAllocator::open_range(PoolId pool, Address base) {
  ranges_[pool].base = base;
  add_unmapped(new_segment(pool, base, kExpandableRangeSize));
}

Allocator::Handle ExpandableAllocator::adopt(PoolId pool, const SegmentChange& segment) {
  if (!ranges_.contains(pool)) open_range(pool, segment.address);
  const Handle top = ranges_[pool].unmapped.rbegin()->second;
  const Bytes gap = segment.address - blocks_[top].address;
  if (gap + segment.bytes >= blocks_[top].size) return kNone;
  if (gap == 0) remove_unmapped(top);
  const Handle handle = gap == 0 ? top : split(top, gap);
  add_unmapped(split(handle, segment.bytes));
  return handle;
}

Allocator::Handle ExpandableAllocator::find_room(PoolId pool, Bytes size) {
  if (!ranges_.contains(pool)) open_range(pool, driver_.place(kExpandableRangeSize));
  for (const auto& [address, hole] : ranges_[pool].unmapped) {
    const Handle first = is(blocks_[hole].previous, State::kFree) ? blocks_[hole].previous : hole;
    Bytes room = 0;
    for (Handle at = first; room < size && at != kNone && !is(at, State::kInUse);) {
      room += blocks_[at].size;
      at = blocks_[at].next;
    }
    if (room >= size) return first;
  }
  return kNone;
}

Allocator::Handle ExpandableAllocator::grow(PoolId pool, Bytes size) {
  const Handle handle = find_room(pool, size);
  if (handle == kNone) return kNone;
  Bytes mapped = 0;
  if (is(handle, State::kFree)) {
    remove_free(handle);
    mapped = blocks_[handle].size;
  }
  // This may map nothing: a free block that max_split_size turned down can be large enough as it
  // is.
  while (mapped < size) {
    const Handle hole = mapped == 0 ? handle : blocks_[handle].next;
    const Bytes pages = std::min(round_up(size - mapped, page_size(pool)), blocks_[hole].size);
    if (stats_.reserved.current + pages > driver_.capacity) {
      if (mapped > 0) add_free(handle);
      return kNone;
    }
    reserve(pool, blocks_[hole].address, pages);
    remove_unmapped(hole);
    if (pages < blocks_[hole].size) add_unmapped(split(hole, pages));
    blocks_[hole].state = State::kFree;
    if (hole != handle) absorb_next(handle);
    if (const Handle next = blocks_[handle].next; is(next, State::kFree)) {
      remove_free(next);
      absorb_next(handle);
    }
    mapped = blocks_[handle].size;
  }
  return handle;
}

void ExpandableAllocator::release(Handle handle) {
  const Block block = blocks_[handle];
  const Bytes page = page_size(block.pool);
  const Bytes offset = block.address - ranges_[block.pool].base;
  const Bytes begin = round_up(offset, page);
  const Bytes end = (offset + block.size) / page * page;
  if (begin >= end) return;

  remove_free(handle);
  if (begin > offset) {
    const Handle edge = handle;
    handle = split(edge, begin - offset);
    add_free(edge);
  }
  if (end - begin < blocks_[handle].size) add_free(split(handle, end - begin));
  reserve(block.pool, blocks_[handle].address, begin - end);

  if (const Handle next = blocks_[handle].next; is(next, State::kUnmapped)) {
    remove_unmapped(next);
    absorb_next(handle);
  }
  if (const Handle previous = blocks_[handle].previous; is(previous, State::kUnmapped)) {
    absorb_next(previous);
  } else {
    add_unmapped(handle);
  }
}

void ExpandableAllocator::add_unmapped(Handle handle) {
  Block& block = blocks_[handle];
  block.state = State::kUnmapped;
  ranges_[block.pool].unmapped[block.address] = handle;
}

void ExpandableAllocator::remove_unmapped(Handle handle) {
  ranges_[blocks_[handle].pool].unmapped.erase(blocks_[handle].address);
}

}  // namespace memplan
