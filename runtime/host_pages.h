// Large blocks of host memory. Most of the time that it takes to fill or to pin one goes to page
// faults, so these ask for huge pages, and can take their faults on several threads.
#pragma once

#include <cstddef>

#include "core/bytes.h"

namespace memplan::runtime {

// Smaller blocks gain nothing from this.
inline constexpr Bytes kLargeHostBlock = 8 * kMiB;

// Throws OutOfMemory.
std::byte* map_host_pages(Bytes bytes);
void unmap_host_pages(std::byte* memory, Bytes bytes);
// Makes the kernel supply the pages now, and keeps them from any forked child, for which it would
// have to copy pinned pages at once.
void prepare_for_pinning(std::byte* memory, Bytes bytes);

}  // namespace memplan::runtime
