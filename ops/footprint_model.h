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
  double seconds = 0;  // where it was measured
};

// Finds a measurement, on the target itself, of the call with this text.
using MeasurementLookup = std::function<std::optional<OpCost>(const std::string& call_text)>;

// What an op's tags and schema say.
struct OpKind {
  bool elementwise = false;
  bool returns_argument = false;  // it is in place, or an out= overload
};

// A call's footprint from its op's rule. An op with no rule allocates its results; unless it is
// elementwise, that is an estimate, bounded by a temporary as large as its operands and results.
OpCost model_cost(const OpCall& call, const Target& target, const InferResults& infer,
                  OpKind kind = {});

}  // namespace memplan
