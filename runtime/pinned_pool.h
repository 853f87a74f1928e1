// A pool of page-locked host memory, which is too slow to get from the driver for each use.
#pragma once

#include <map>

#include "memory/free_ranges.h"
#include "runtime/memory.h"

namespace memplan::runtime {

// Small requests share slabs. A large one gets a slab of its own size, which later requests may
// split. A block is reused only once the copies that touched it have finished. Any thread may call
// it.
class PinnedPool : public std::enable_shared_from_this<PinnedPool> {
 public:
  explicit PinnedPool(Device& device) : device_(device) {}
  ~PinnedPool();

  std::shared_ptr<Memory> allocate(Bytes bytes);
  // Waits for unfinished copies, then gives back the slabs that are wholly free.
  void trim();
  PoolUsage usage();

 private:
  struct Slab {
    std::byte* data = nullptr;
    Bytes bytes = 0;
  };
  struct Returned {
    FreeRanges::Range range;
    std::vector<Event> unfinished;
  };

  Address take(Bytes size);
  void collect(bool wait);
  void release_free_slabs();

  Device& device_;
  std::mutex mutex_;
  // Each slab has a made-up address, with a gap before the next, so that free ranges never merge
  // across two slabs.
  std::map<Address, Slab> slabs_;
  Address next_slab_ = 0;
  FreeRanges free_;
  std::vector<Returned> returned_;
  PoolUsage usage_;
};

// The one that a device's BufferManagers share.
std::shared_ptr<PinnedPool> shared_pinned_pool(Device& device);

}  // namespace memplan::runtime
