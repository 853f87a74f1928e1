#include "memory/stream_ordered_allocator.h"

namespace memplan {
namespace {

constexpr Bytes kPoolAlignment = 512;
// Far more than any card has, yet small enough to bound the table of pages.
constexpr Bytes kPoolRangeSize = 4096 * kGiB;

}  // namespace

StreamOrderedAllocator::StreamOrderedAllocator(Bytes capacity, std::int64_t lag)
    : capacity_(capacity), lag_(lag) {
  free_.add(kPage, kPoolRangeSize);
}

std::optional<Allocator::Handle> StreamOrderedAllocator::allocate(Bytes bytes, StreamId stream,
                                                                  PrivatePool /*pool*/) {
  // Under this backend, PyTorch applies its memory fraction to used bytes, not reserved ones.
  if (used_bytes() + bytes > std::min(cap_, capacity_)) return std::nullopt;
  const Bytes size = round_up(bytes, kPoolAlignment);
  std::optional<Address> address = recent_[stream].take(size);
  if (!address) {
    for (auto& [other, recent] : recent_) merge_recent(recent);
    address = free_.take(size);
  }
  if (!address) return std::nullopt;

  const Block block{*address, bytes, stream};
  complete_frees_before(++allocations_ - lag_);
  touch(block, +1);
  if (touched_ > capacity_) complete_frees_before(kUnlimited);
  if (touched_ > capacity_) {
    touch(block, -1);
    free_.add(*address, size);
    return std::nullopt;
  }
  stats_.reserved.add(std::max<Bytes>(0, touched_ - stats_.reserved.current));
  count(bytes);
  return blocks_.add(block);
}

void StreamOrderedAllocator::free(Handle handle) {
  Block& block = in_flight_.emplace_back(blocks_[handle]);
  block.freed_at = allocations_;
  recent_[block.stream].add(block.address, round_up(block.bytes, kPoolAlignment));
  count(-block.bytes);
  blocks_.remove(handle);
}

void StreamOrderedAllocator::synchronize() { trim_to(release_threshold_); }

void StreamOrderedAllocator::trim_to(Bytes keep) {
  complete_frees_before(kUnlimited);
  const Bytes kept = std::max(touched_, round_up(keep, kPage));
  stats_.reserved.add(std::min<Bytes>(0, kept - stats_.reserved.current));
}

void StreamOrderedAllocator::touch(const Block& block, int change) {
  const auto first = static_cast<std::size_t>(block.address / kPage);
  const auto end = static_cast<std::size_t>(ceil_div(block.address + block.bytes, kPage));
  if (users_.size() < end) users_.resize(end);
  for (std::size_t page = first; page < end; ++page) {
    const bool was_idle = users_[page] == 0;
    users_[page] += change;
    if (was_idle || users_[page] == 0) touched_ += change * kPage;
  }
}

void StreamOrderedAllocator::complete_frees_before(std::int64_t allocation) {
  for (; !in_flight_.empty() && in_flight_.front().freed_at < allocation; in_flight_.pop_front()) {
    touch(in_flight_.front(), -1);
  }
}

void StreamOrderedAllocator::merge_recent(FreeRanges& recent) {
  if (recent.empty()) return;
  for (const auto& [address, size] : recent.ranges()) {
    recent.take_before(address + size);
    free_.add(address, size);
  }
}

void StreamOrderedAllocator::count(Bytes change) {
  for (Gauge* gauge : {&stats_.requested, &stats_.allocated, &stats_.active}) gauge->add(change);
}

}  // namespace memplan
