// The scenario that Python passes to each binding that replays a trace.
#pragma once

#include "memory/prediction.h"
#include "python/bindings/topics.h"

namespace memplan::bindings {

// An allocator setting and the memory that it may use.
struct Scenario {
  std::string allocator;
  Limits limits;

  [[nodiscard]] AllocatorConfig config(const Trace& trace) const {
    return parse_allocator_config(allocator, trace.torch);
  }
  [[nodiscard]] ReplayOptions options(const Trace& trace) const {
    return options_for(config(trace), limits);
  }
};

}  // namespace memplan::bindings
