#pragma once

#include "ops/footprint_model.h"
#include "ops/notation.h"
#include "python/bindings/topics.h"

namespace memplan::bindings {

// `find` gives a call's (first, steady) footprints as text, or None.
inline MeasurementLookup lookup_through(py::function find) {
  // Never released: the tracer outlives the interpreter.
  return [find = find.release()](const std::string& call) -> std::optional<OpCost> {
    const py::gil_scoped_acquire gil;
    const auto found = find(call).cast<std::optional<std::pair<std::string, std::string>>>();
    if (!found) return std::nullopt;
    OpCost cost{.steady = parse_footprint(found->second), .provenance = Provenance::kMeasured};
    if (found->first != found->second) cost.first = parse_footprint(found->first);
    return cost;
  };
}

}  // namespace memplan::bindings
