#include "memory/allocator.h"

#include <utility>

#include "memory/caching_allocator.h"
#include "memory/expandable_allocator.h"
#include "memory/stitching_allocator.h"
#include "memory/stream_ordered_allocator.h"

namespace memplan {

std::unique_ptr<Allocator> make_allocator(const AllocatorConfig& config, Driver driver) {
  if (config.backend == Backend::kCudaMallocAsync) {
    return std::make_unique<StreamOrderedAllocator>(driver.capacity);
  }
  if (config.backend == Backend::kCompacting) {
    return std::make_unique<StitchingAllocator>(driver.capacity);
  }
  if (config.expandable_segments) {
    return std::make_unique<ExpandableAllocator>(config, std::move(driver));
  }
  return std::make_unique<CachingAllocator>(config, std::move(driver));
}

}  // namespace memplan
