#include "ops/rules/rules.h"

namespace memplan::rules {
namespace {

// One value for each row, shaped to broadcast against the input.
TensorSpec row_statistic(const TensorSpec& input, const Value& normalized_shape) {
  Dims sizes = input.sizes;
  const auto normalized = std::min(std::ssize(normalized_shape.list()), input.rank());
  std::fill(sizes.end() - normalized, sizes.end(), 1);
  return TensorSpec::contiguous(accumulator(input.dtype), std::move(sizes));
}

void rms_norm(Sketch& s) {
  const TensorSpec& input = s.tensor(0);
  const Buffer packed = s.contiguous(input);
  s.output(0, TensorSpec::contiguous(input.dtype, input.sizes));
  s.output(1, row_statistic(input, s.argument(1)));
}

void layer_norm(Sketch& s) {
  const TensorSpec& input = s.tensor(0);
  const Buffer packed = s.contiguous(input);
  s.output(0, TensorSpec::contiguous(input.dtype, input.sizes));
  s.output(1, row_statistic(input, s.argument(1)));
  s.output(2, row_statistic(input, s.argument(1)));
}

}  // namespace

void add_normalization(Table& table) {
  add(table, {"_fused_rms_norm"}, rms_norm);
  add(table, {"native_layer_norm"}, layer_norm);
}

}  // namespace memplan::rules
