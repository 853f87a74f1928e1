#include "ops/rules/reduce_kernel.h"
#include "ops/rules/rules.h"

namespace memplan::rules {
namespace {

// Kernels widen half to float as they read; any other change of dtype is a copy made first.
void sum(Sketch& s) {
  s.outputs();
  const TensorSpec& input = s.tensor(0);
  const DType result = s.inferred(0).dtype;
  const bool cast = result != input.dtype && !(is_half(input.dtype) && result == DType::kF32);
  const Buffer converted = s.copy_if(cast, input.like(result));
  sum_kernel(s, cast ? input.like(result) : input, s.argument(1).dims());
}

}  // namespace

void add_reduction(Table& table) { add(table, {"sum", "mean"}, sum); }

}  // namespace memplan::rules
