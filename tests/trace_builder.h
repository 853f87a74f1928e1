// Builds small traces for tests, by hand or at random.
#pragma once

#include <random>

#include "core/trace.h"

namespace memplan {

struct TraceBuilder {
  Trace trace;

  AllocationId allocate(Allocation allocation, Phase phase = Phase::kOther) {
    allocation.upper_bytes = std::max(allocation.upper_bytes, allocation.bytes);
    allocation.site = static_cast<SiteId>(trace.sites.size());
    trace.sites.push_back({.phase = phase});
    const auto id = static_cast<AllocationId>(trace.allocations.size());
    trace.allocations.push_back(allocation);
    trace.events.push_back({EventKind::kAlloc, allocation.site, id});
    return id;
  }

  // A kernel. The allocations that come next are its own.
  void run(Phase phase, std::int64_t nanoseconds, const std::vector<AllocationId>& operands = {},
           std::int64_t flops = 0) {
    trace.operands.insert(trace.operands.end(), operands.begin(), operands.end());
    trace.ops.push_back({trace.events.size(), static_cast<SiteId>(trace.sites.size()),
                         static_cast<std::uint32_t>(trace.operands.size()), flops, nanoseconds});
    trace.sites.push_back({.phase = phase});
  }

  void free(AllocationId id) { trace.events.push_back({EventKind::kFree, 0, id}); }
  void mark(EventKind kind, std::int64_t value = 0) { trace.events.push_back({kind, 0, 0, value}); }
};

inline Trace random_trace(std::uint64_t seed, int length) {
  std::mt19937_64 random(seed);
  TraceBuilder builder;
  std::vector<AllocationId> live;
  for (int i = 0; i < length; ++i) {
    if (random() % 40 < live.size()) {
      std::swap(live[random() % live.size()], live.back());
      builder.free(live.back());
      live.pop_back();
    } else {
      const auto bytes =
          static_cast<Bytes>(1 + random() % (std::uint64_t{1} << (8 + random() % 20)));
      live.push_back(
          builder.allocate({.bytes = bytes, .stream = static_cast<StreamId>(random() % 2)}));
    }
  }
  return builder.trace;
}

}  // namespace memplan
