#pragma once

#include <functional>
#include <optional>
#include <string>

#include "ops/sketch.h"

namespace memplan {

struct OpCost {
  Footprint steady;
  std::optional<Footprint> first{};  // where the first call of a signature differs
  Provenance provenance = Provenance::kRuled;
};

// Finds a measurement, on the target itself, of the call with this text.
using MeasurementLookup = std::function<std::optional<OpCost>(const std::string& call_text)>;

// A call's footprint from its op's rule. An op with no rule allocates its results; unless it is
// `elementwise`, that is an estimate, bounded by a temporary as large as its operands and results.
OpCost model_cost(const OpCall& call, const Target& target, const InferResults& infer,
                  bool elementwise);

}  // namespace memplan
