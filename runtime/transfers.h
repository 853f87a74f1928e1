// The copies that a plan makes between host memory of the runtime's and device memory of torch's.
// There are thousands in a step, so each takes as few of the driver's calls as it can.
#pragma once

#include <span>

#include "runtime/memory.h"

namespace memplan::runtime {

enum class Direction : std::uint8_t { kToHost, kToDevice };

// Queues the copy on `stream`, behind the work so far on each stream of `after` and the host
// memory's own. The caller keeps the device memory alive until the returned event.
Event start_transfer(Direction direction, std::byte* on_device, Memory& on_host, Bytes bytes,
                     const Stream& stream, std::span<const StreamHandle> after);

}  // namespace memplan::runtime
