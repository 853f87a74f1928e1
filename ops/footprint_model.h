// Works out a call's footprint from its op's rule, where there is no measurement of it.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "ops/sketch.h"

namespace memplan {

struct OpCost {
  Footprint steady;
  std::optional<Footprint> first{};  // set if the first call with these arguments differs
  Provenance provenance = Provenance::kRuled;
  double seconds = 0;  // set if the call was measured
};

// Finds a measurement, on the target itself, of the call with this text.
using MeasurementLookup = std::function<std::optional<OpCost>(const std::string& call_text)>;

// What an op's tags and schema say.
struct OpKind {
  bool elementwise = false;
  bool returns_argument = false;  // it is in place, or an out= overload
};

// A call's footprint from its op's rule. An op with no rule is taken to allocate only its results.
// Unless it is elementwise, that counts as an estimate, whose upper bound adds a temporary as large
// as its operands and results together.
OpCost model_cost(const OpCall& call, const Target& target, const InferResults& infer,
                  OpKind kind = {});

}  // namespace memplan
