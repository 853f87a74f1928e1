// Reductions, such as sums, norms and histograms.
#include "ops/rules/reduce_kernel.h"
#include "ops/rules/rules.h"

namespace memplan::rules {
namespace {

constexpr Accumulation kWithIndex{16, 4, false};

// Kernels widen half to float as they read; any other change of dtype is a copy made first.
template <class Kernel>
void in_result_dtype(Sketch& s, const Kernel& kernel) {
  s.outputs();
  const TensorSpec& input = s.tensor(0);
  const DType result = s.inferred(0).dtype;
  const bool cast = result != input.dtype && !(is_half(input.dtype) && result == DType::kF32);
  const Buffer converted = s.copy_if(cast, input.like(result));
  kernel(cast ? input.like(result) : input);
}

Accumulation widened(const TensorSpec& input) {
  return {item_bytes(accumulator(input.dtype)), 4, !is_half(input.dtype)};
}

void sum(Sketch& s) {
  in_result_dtype(s, [&](const TensorSpec& input) { sum_kernel(s, input, s.argument(1).dims()); });
}

void product_of(Sketch& s) {
  in_result_dtype(s, [&](const TensorSpec& input) {
    reduce_kernel(s, input, s.call().op == "aten::prod" ? Dims{} : s.argument(1).dims(),
                  widened(input));
  });
}

void norm(Sketch& s) {
  const TensorSpec& input = s.tensor(0);
  const Dims dims = s.argument(2).dims();
  if (!is_floating(input.dtype)) {
    unknown_temporaries(s);
    return;
  }
  in_result_dtype(s, [&](const TensorSpec& read) { reduce_kernel(s, read, dims, widened(read)); });
  // Over dimensions of length 1, the norm is an absolute value.
  if (s.inferred(0).numel() == input.numel() && s.call().op == "aten::linalg_vector_norm") {
    s.estimate(0, 2 * input.like(s.inferred(0).dtype).bytes()).reset();
  }
}

void extreme(Sketch& s) {
  s.outputs();
  reduce_kernel(s, s.tensor(0), s.argument(1).dims(), {item_bytes(s.tensor(0).dtype)});
}

void extreme_of_all(Sketch& s) {
  const TensorSpec& input = s.tensor(0);
  s.output(0, TensorSpec::contiguous(input.dtype, {}));
  const Buffer packed = s.contiguous(input);
  reduce_kernel(s, input.packed(), {}, {item_bytes(input.dtype)});
}

void both_extremes(Sketch& s) {
  s.outputs();
  const TensorSpec& input = s.tensor(0);
  const bool whole = s.argument(1).is_none();
  const Buffer packed = whole ? s.contiguous(input) : Buffer();
  reduce_kernel(s, whole ? input.packed() : input, s.argument(1).dims(),
                {2 * item_bytes(input.dtype), 4, false});
}

void extreme_with_index(Sketch& s) {
  s.outputs();
  const TensorSpec& input = s.tensor(0);
  const bool flattened = s.argument(1).is_none() && input.rank() > 1;
  const Buffer packed = flattened ? s.contiguous(input) : Buffer();
  reduce_kernel(s, flattened ? input.packed() : input, s.argument(1).dims(), kWithIndex);
}

void all_or_any(Sketch& s) {
  s.outputs();
  reduce_kernel(s, s.tensor(0), s.call().arguments.size() > 1 ? s.argument(1).dims() : Dims{},
                {item_bytes(s.tensor(0).dtype)});
}

void variance(Sketch& s) {
  s.outputs();
  reduce_kernel(s, s.tensor(0), s.argument(1).dims(), kWelford);
}

void count_nonzero(Sketch& s) {
  const TensorSpec& input = s.tensor(0);
  const Buffer mask = s.copy_if(input.dtype != DType::kBool, input.like(DType::kBool));
  s.outputs();
  const Buffer counts = s.copy(input.like(DType::kI64));
  sum_kernel(s, input.like(DType::kI64), s.argument(1).dims());
}

// With no range given, the kernel first finds the data's minimum and maximum.
void histogram(Sketch& s) {
  s.outputs();
  if (s.argument(2).number() == s.argument(3).number())
    s.estimate(0, s.tensor(0).bytes() + kMiB).reset();
}

}  // namespace

void add_reduction(Table& table) {
  add(table, {"sum", "mean", "nansum"}, sum);
  add(table, {"prod"}, product_of);
  add(table, {"linalg_vector_norm", "norm"}, norm);
  add(table, {"amax", "amin"}, extreme);
  add(table, {"max", "min"}, extreme_of_all);
  add(table, {"max.dim", "min.dim", "max.dim_max", "min.dim_min", "argmax", "argmin"},
      extreme_with_index);
  add(table, {"aminmax"}, both_extremes);
  add(table, {"all.dim", "any.dim", "all.dims", "any.dims", "all", "any"}, all_or_any);
  add(table, {"all.all_out", "any.all_out"}, unknown_temporaries);
  add(table, {"var", "std", "var_mean", "std_mean"}, variance);
  add(table, {"count_nonzero"}, count_nonzero);
  add(table, {"histc"}, histogram);
}

}  // namespace memplan::rules
