#include "ops/footprint_model.h"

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
                  bool elementwise) {
  Sketch sketch(call, target, infer);
  if (const rules::Rule rule = find_rule(call.op)) {
    rule(sketch);
  } else if (!elementwise) {
    rules::unknown_temporaries(sketch);
  }
  const Provenance provenance = sketch.is_estimate() ? Provenance::kEstimated : Provenance::kRuled;
  return {.steady = sketch.finish(), .provenance = provenance};
}

}  // namespace memplan
