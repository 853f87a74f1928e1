#include "memory/stitching_allocator.h"

namespace memplan {

std::optional<Allocator::Handle> StitchingAllocator::allocate(Bytes bytes, StreamId /*stream*/,
                                                              PrivatePool /*pool*/) {
  const Bytes size = round_up(bytes, kAlignment);
  std::optional<Address> address = free_.take(size);
  if (!address) {
    if (!grow_for(size)) return std::nullopt;
    address = free_.take(size);
  }
  stats_.requested.add(bytes);
  stats_.allocated.add(size);
  stats_.active.add(size);
  return blocks_.add({address ? Pieces{{*address, size}} : stitch(size), bytes});
}

void StitchingAllocator::free(Handle handle) {
  for (const auto& [address, size] : pieces(handle)) free_.add(address, size);
  stats_.requested.add(-blocks_[handle].requested);
  stats_.allocated.add(-block_size(handle));
  stats_.active.add(-block_size(handle));
  blocks_.remove(handle);
}

void StitchingAllocator::empty_cache() {
  const Address top = stats_.reserved.current - free_.take_before(stats_.reserved.current);
  const Bytes kept = round_up(top, kPage);
  free_.add(top, kept - top);
  stats_.reserved.add(kept - stats_.reserved.current);
}

// The smallest gaps come first, so that the large ones are left for blocks that need no stitching.
StitchingAllocator::Pieces StitchingAllocator::whole_pages() const {
  Pieces runs;
  for (const auto& [address, size] : free_.smallest_first()) {
    const Address first = round_up(address, kPage);
    const Address end = (address + size) / kPage * kPage;
    if (end > first) runs.emplace_back(first, end - first);
  }
  return runs;
}

bool StitchingAllocator::grow_for(Bytes size) {
  const Bytes mapped = stats_.reserved.current;
  const Bytes at_top = free_.take_before(mapped);
  free_.add(mapped - at_top, at_top);
  Bytes in_gaps = 0;
  for (const auto& [address, bytes] : whole_pages()) in_gaps += bytes;
  const Bytes growth = round_up(std::max<Bytes>(0, size - std::max(at_top, in_gaps)), kPage);
  if (growth > 0 && mapped + growth > std::min(cap_, capacity_)) return false;
  free_.add(mapped, growth);
  stats_.reserved.add(growth);
  return true;
}

StitchingAllocator::Pieces StitchingAllocator::stitch(Bytes size) {
  Pieces taken;
  for (const auto& [address, room] : whole_pages()) {
    if (size == 0) break;
    const Bytes bytes = std::min(size, room);
    free_.take_at(address, bytes);
    taken.emplace_back(address, bytes);
    size -= bytes;
  }
  return taken;
}

}  // namespace memplan
