#pragma once

#include <optional>

#include "core/trace.h"

namespace memplan {

// Memory that is still growing when the trace ends.
struct Growth {
  Bytes bytes_per_step = 0;  // in live bytes at the end of a step
  SiteId site = 0;           // the place whose live bytes grew most
};

// Present if live bytes rose at each of the last three step ends (or two, in a trace of three
// steps).
std::optional<Growth> find_growth(const Trace& trace);

}  // namespace memplan
