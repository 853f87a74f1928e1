#include "runtime/pinned_pool.h"

#include <algorithm>
#include <utility>

#include "core/errors.h"

namespace memplan::runtime {
namespace {

constexpr Bytes kAlignment = 512;
constexpr Bytes kSharedSlab = 8 * kMiB;
constexpr Bytes kLargeRequest = kMiB;

}  // namespace

PinnedPool::~PinnedPool() {
  without_throwing([this] { trim(); });
}

std::shared_ptr<Memory> PinnedPool::allocate(Bytes bytes) {
  check_size(bytes);
  if (bytes == 0) return fixed_memory(MemoryKind::kPinnedPool, nullptr, 0, {});
  const Bytes size = round_up(bytes, kAlignment);
  const std::scoped_lock lock(mutex_);
  const Address address = take(size);
  usage_.used += size;
  const auto& [start, slab] = *std::prev(slabs_.upper_bound(address));
  return fixed_memory(MemoryKind::kPinnedPool, slab.data + (address - start), bytes,
                      [pool = shared_from_this(), address, size](Uses& uses) {
                        std::vector<Event> unfinished = uses.unfinished();
                        const std::scoped_lock returning(pool->mutex_);
                        pool->returned_.push_back({{address, size}, std::move(unfinished)});
                        pool->usage_.used -= size;
                      });
}

Address PinnedPool::take(Bytes size) {
  collect(false);
  if (const auto address = free_.take(size)) return *address;
  // Pinning is some twenty times slower than copying, so waiting for a copy beats growing.
  if (size >= kLargeRequest) {
    collect(true);
    if (const auto address = free_.take(size)) return *address;
    // Release idle slabs, or a series of ever larger requests would each leave one behind.
    if (usage_.free() > std::max(usage_.used, 8 * size)) release_free_slabs();
  }
  Slab slab{.bytes = size >= kLargeRequest ? round_up(size, 4 * kKiB) : kSharedSlab};
  try {
    slab.data = device_.allocate_pinned(slab.bytes);
  } catch (const OutOfMemory&) {
    release_free_slabs();
    slab.data = device_.allocate_pinned(slab.bytes);
  }
  const Address start = std::exchange(next_slab_, next_slab_ + slab.bytes + kAlignment);
  slabs_[start] = slab;
  usage_.reserved += slab.bytes;
  free_.add(start + size, slab.bytes - size);
  return start;
}

void PinnedPool::collect(bool wait) {
  std::erase_if(returned_, [&](const Returned& block) {
    if (wait) std::ranges::for_each(block.unfinished, &Event::synchronize);
    if (!std::ranges::all_of(block.unfinished, &Event::is_done)) return false;
    free_.add(block.range.first, block.range.second);
    return true;
  });
}

void PinnedPool::release_free_slabs() {
  for (const auto& [address, size] : free_.ranges()) {
    const auto slab = slabs_.find(address);
    if (slab == slabs_.end() || slab->second.bytes != size) continue;
    free_.take_before(address + size);
    usage_.reserved -= size;
    device_.free_pinned(slabs_.extract(slab).mapped().data);
  }
}

void PinnedPool::trim() {
  const std::scoped_lock lock(mutex_);
  collect(true);
  release_free_slabs();
}

PoolUsage PinnedPool::usage() {
  const std::scoped_lock lock(mutex_);
  return usage_;
}

std::shared_ptr<PinnedPool> shared_pinned_pool(Device& device) {
  static std::mutex mutex;
  static auto* const pools = new std::map<Device*, std::shared_ptr<PinnedPool>>;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<PinnedPool>& pool = (*pools)[&device];
  if (!pool) pool = std::make_shared<PinnedPool>(device);
  return pool;
}

}  // namespace memplan::runtime
