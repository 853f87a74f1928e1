#include "ops/footprint_model.h"

#include <stdexcept>

#include "ops/rules/rules.h"

namespace memplan {
namespace {

const rules::Table& rule_table() {
  static const rules::Table table = [] {
    rules::Table all;
    for (const auto add : rules::kFamilies) add(all);
    return all;
  }();
  return table;
}

rules::Rule find_rule(std::string_view op) {
  constexpr std::string_view kNamespace = "aten::";
  if (!op.starts_with(kNamespace)) return nullptr;
  op.remove_prefix(kNamespace.size());
  for (const std::string_view name : {op, op.substr(0, op.find('.'))}) {
    if (const auto found = rule_table().find(name); found != rule_table().end())
      return found->second;
  }
  return op.starts_with("_foreach_") ? rules::foreach_elementwise : nullptr;
}

Bytes device_bytes(const Value::List& values) {
  Bytes total = 0;
  for (const Value& value : values) {
    for_each_tensor(value, [&](const TensorSpec& t) { total += t.on_device() ? t.bytes() : 0; });
  }
  return total;
}

}  // namespace

void rules::unknown_temporaries(Sketch& s) {
  s.outputs();
  s.estimate(0, device_bytes(s.call().arguments) + device_bytes(s.inferred())).reset();
}

OpCost model_cost(const OpCall& call, const Target& target, const InferResults& infer,
                  OpKind kind) {
  const auto cost_by = [&](rules::Rule rule, bool first_call) -> OpCost {
    Sketch sketch(call, target, infer, first_call);
    rule(sketch);
    const Provenance provenance =
        sketch.is_estimate() ? Provenance::kEstimated : Provenance::kRuled;
    return {.steady = sketch.finish(), .provenance = provenance};
  };
  const rules::Rule fallback = kind.elementwise ? rules::results_only : rules::unknown_temporaries;
  const rules::Rule rule = find_rule(call.op);
  if (rule == nullptr) return cost_by(fallback, false);
  try {
    OpCost cost = cost_by(rule, false);
    // A rule that allocates new results is wrong for an in-place or out= overload.
    const Value::List& results = cost.steady.results;
    if (kind.returns_argument && (results.empty() || results[0].tensor().argument < 0))
      return cost_by(fallback, false);
    if (call.flags.cudnn_benchmark) cost.first = cost_by(rule, true).steady;
    return cost;
  } catch (const std::out_of_range&) {
    // The operands have a rank that the rule did not expect. If they are invalid, the fallback asks
    // PyTorch for the shapes, which raises the real error.
    return cost_by(fallback, false);
  }
}

}  // namespace memplan
