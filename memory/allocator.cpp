#include "memory/allocator.h"

#include <utility>

#include "core/errors.h"
#include "memory/caching_allocator.h"
#include "memory/expandable_allocator.h"

namespace memplan {

std::unique_ptr<Allocator> make_allocator(const AllocatorConfig& config, Driver driver) {
  if (config.backend == Backend::kCudaMallocAsync) {
    throw Unsupported("backend:cudaMallocAsync is not modelled: use backend:native");
  }
  if (config.expandable_segments) {
    return std::make_unique<ExpandableAllocator>(config, std::move(driver));
  }
  return std::make_unique<CachingAllocator>(config, std::move(driver));
}

}  // namespace memplan
