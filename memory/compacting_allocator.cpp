#include "memory/compacting_allocator.h"

namespace memplan {

std::optional<Allocator::Handle> CompactingAllocator::allocate(Bytes bytes, StreamId /*stream*/,
                                                               PrivatePool /*pool*/) {
  const Bytes size = round_up(bytes, kAlignment);
  if (stats_.allocated.current + size > std::min(cap_, capacity_)) return std::nullopt;
  std::optional<Address> address = place(free_, size);
  if (!address) {
    // Try the request on the compacted free ranges first, so that blocks move only if it then fits.
    Compaction compaction = choose_moves();
    address = place(compaction.free, size);
    if (!address) return std::nullopt;
    apply(std::move(compaction));
    ++stats_.retries;
  }
  stats_.requested.add(bytes);
  stats_.allocated.add(size);
  stats_.active.add(size);
  return blocks_.add({*address, size, bytes});
}

void CompactingAllocator::free(Handle handle) {
  const Block block = std::exchange(blocks_[handle], {});
  blocks_.remove(handle);
  free_.add(block.address, block.size);
  stats_.requested.add(-block.requested);
  stats_.allocated.add(-block.size);
  stats_.active.add(-block.size);
}

void CompactingAllocator::empty_cache() {
  const Address top = stats_.reserved.current - free_.take_before(stats_.reserved.current);
  const Bytes kept = round_up(top, page_);
  free_.add(top, kept - top);
  stats_.reserved.add(kept - stats_.reserved.current);
}

std::optional<Address> CompactingAllocator::place(FreeRanges& free, Bytes size) {
  if (const auto address = free.take(size)) return address;
  const Bytes mapped = stats_.reserved.current;
  const Address top = mapped - free.take_before(mapped);
  const Bytes needed = round_up(top + size, page_);
  if (needed > std::min(cap_, capacity_)) {
    free.add(top, mapped - top);
    return std::nullopt;
  }
  stats_.reserved.add(needed - mapped);
  free.add(top + size, needed - top - size);
  return top;
}

CompactingAllocator::Compaction CompactingAllocator::choose_moves() const {
  std::vector<std::pair<Address, Handle>> live;
  for (Handle handle = 0; handle < blocks_.size(); ++handle) {
    if (blocks_[handle].size > 0) live.emplace_back(blocks_[handle].address, handle);
  }
  std::ranges::sort(live);
  Compaction compaction;
  Address top = 0;
  for (const auto& [address, handle] : live) {
    const Block& block = blocks_[handle];
    if (block.pinned) {
      compaction.free.add(top, address - top);
      top = address;
    } else if (address > top) {
      compaction.moves.push_back({handle, address, top, block.size});
    }
    top += block.size;
  }
  compaction.free.add(top, stats_.reserved.current - top);
  return compaction;
}

void CompactingAllocator::apply(Compaction compaction) {
  for (const Move& move : compaction.moves) blocks_[move.block].address = move.to;
  free_ = std::move(compaction.free);
  moves_ = std::move(compaction.moves);
}

}  // namespace memplan
