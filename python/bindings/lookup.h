// Lets C++ look measurements up in the cache, which Python keeps.
#pragma once

#include "ops/footprint_model.h"
#include "ops/notation.h"
#include "python/bindings/topics.h"

namespace memplan::bindings {

// `find` gives a call's (first, steady) footprints as text and its seconds, or None.
inline MeasurementLookup lookup_through(py::function find) {
  // The reference is leaked on purpose, because the tracer outlives the interpreter.
  return [find = find.release()](const std::string& call) -> std::optional<OpCost> {
    const py::gil_scoped_acquire gil;
    const auto found =
        find(call).cast<std::optional<std::tuple<std::string, std::string, double>>>();
    if (!found) return std::nullopt;
    const auto& [first, steady, seconds] = *found;
    OpCost cost{
        .steady = parse_footprint(steady), .provenance = Provenance::kMeasured, .seconds = seconds};
    if (first != steady) cost.first = parse_footprint(first);
    return cost;
  };
}

}  // namespace memplan::bindings
