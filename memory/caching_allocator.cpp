#include "memory/caching_allocator.h"

namespace memplan {

Allocator::Handle CachingAllocator::grow(Pool pool, Bytes size) {
  const Bytes segment = segment_size(size);
  if (stats_.reserved.current + segment > driver_.capacity) return kNone;
  const Address address = driver_.place(segment);
  reserve(pool, address, segment);
  return new_segment(pool, address, segment);
}

void CachingAllocator::release(Handle handle) {
  if (!is_whole_segment(handle)) return;
  remove_free(handle);
  reserve(blocks_[handle].pool, blocks_[handle].address, -blocks_[handle].size);
  discard(handle);
}

bool CachingAllocator::should_split(const Block& block, Bytes size) const {
  const Bytes remainder = block.size - size;
  if (block.pool.small) return remainder >= kMinBlock;
  return size < config_.max_split_size && remainder > kSmallLimit;
}

void CachingAllocator::collect_garbage() {
  if (config_.garbage_collection_threshold == 0 || cap_ == kUnlimited) return;
  const auto target =
      static_cast<Bytes>(config_.garbage_collection_threshold * static_cast<double>(cap_));
  const auto age = [&](Handle handle) {
    return static_cast<double>(large_searches_ - blocks_[handle].freed_at);
  };
  while (stats_.reserved.current > target) {
    std::vector<Handle> candidates;
    double total_age = 0;
    for (const FreeEntry& entry : free_.items()) {
      const Pool pool = blocks_[entry.handle].pool;
      if (pool.small || pool.owner.number != 0 || !is_whole_segment(entry.handle)) continue;
      candidates.push_back(entry.handle);
      total_age += age(entry.handle);
    }
    if (candidates.empty()) return;
    const double mean_age = total_age / static_cast<double>(candidates.size());
    for (const Handle handle : candidates) {
      if (age(handle) >= mean_age) release(handle);
    }
  }
}

bool CachingAllocator::release_oversize(Pool pool, Bytes size) {
  if (config_.max_split_size == kUnlimited) return false;
  const Bytes wanted = std::max(size, config_.max_split_size);
  std::vector<FreeEntry> oversize;
  for (auto position = free_.lower_bound({.pool = pool.key(), .size = config_.max_split_size});
       free_.at(position) != nullptr && free_.at(position)->pool == pool.key();
       position = free_.next(position)) {
    if (free_.at(position)->size >= wanted) {
      release(free_.at(position)->handle);
      return true;
    }
    oversize.push_back(*free_.at(position));
  }
  const Bytes before = stats_.reserved.current;
  for (; !oversize.empty() && before - stats_.reserved.current < wanted; oversize.pop_back()) {
    release(oversize.back().handle);
  }
  return before - stats_.reserved.current >= wanted;
}

}  // namespace memplan
