#include "memory/caching_allocator.h"

namespace memplan {

Allocator::Handle CachingAllocator::grow(PoolId pool, Bytes size) {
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

void CachingAllocator::collect_garbage() {
  if (config_.garbage_collection_threshold == 0 || cap_ == kUnlimited) return;
  const auto target =
      static_cast<Bytes>(config_.garbage_collection_threshold * static_cast<double>(cap_));
  const auto age = [&](Handle handle) {
    return static_cast<double>(large_searches_ - blocks_[handle].requested_or_age);
  };
  while (stats_.reserved.current > target) {
    std::vector<Handle> candidates;
    double total_age = 0;
    for (PoolId pool = 0; pool < pools_.size(); ++pool) {
      if (pools_[pool].small || pools_[pool].owner.number != 0) continue;
      for (const Handle handle : free_blocks(pool)) {
        if (is_whole_segment(handle)) total_age += age(candidates.emplace_back(handle));
      }
    }
    if (candidates.empty()) return;
    const double mean_age = total_age / static_cast<double>(candidates.size());
    for (const Handle handle : candidates) {
      if (age(handle) >= mean_age) release(handle);
    }
  }
}

bool CachingAllocator::release_oversize(PoolId pool, Bytes size) {
  if (config_.max_split_size == kUnlimited) return false;
  const Bytes wanted = std::max(size, config_.max_split_size);
  if (const Handle enough = pools_[pool].free.best_fit(wanted); enough != kNone) {
    release(enough);
    return true;
  }
  std::vector<Handle> oversize = free_blocks(pool, config_.max_split_size);
  const Bytes before = stats_.reserved.current;
  for (; !oversize.empty() && before - stats_.reserved.current < wanted; oversize.pop_back()) {
    release(oversize.back());
  }
  return before - stats_.reserved.current >= wanted;
}

}  // namespace memplan
