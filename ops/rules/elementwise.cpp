// Factories, copies, and the foreach and fused optimizer kernels.
#include "ops/rules/rules.h"

namespace memplan::rules {
namespace {

void returns_first_argument(Sketch& s) {
  TensorSpec self = s.tensor(0);
  self.argument = 0;
  s.result(0, {std::move(self)});
}

// Between host and device, only a dense block of one dtype moves without staging.
void copy(Sketch& s) {
  const TensorSpec& to = s.tensor(0);
  const TensorSpec& from = s.tensor(1);
  returns_first_argument(s);
  if (to.on_device() == from.on_device() || to.numel() == 0) return;
  const bool same_layout =
      (to.is_contiguous() && from.is_contiguous() && to.numel() == from.numel()) ||
      (to.is_dense() && to.sizes == from.sizes && to.strides == from.strides);
  const bool same_dtype = to.dtype == from.dtype;
  if (same_layout && same_dtype) return;

  // The device converts for a non-blocking copy; otherwise the host does.
  const bool device_converts = s.argument(2).flag();
  const DType staged = device_converts == from.on_device() ? to.dtype : from.dtype;
  const TensorSpec& resident = to.on_device() ? to : from;
  const Bytes staged_bytes = to.numel() * item_bytes(staged);
  const bool converted = staged != resident.dtype;
  const bool packed = resident.is_contiguous() && resident.numel() == to.numel();
  if (to.on_device()) {
    if (converted || !packed) s.scratch(staged_bytes);
    return;
  }
  const Buffer cast = s.temporary(converted ? from.numel() * item_bytes(staged) : 0);
  const bool cast_is_packed =
      converted && from.like().is_contiguous() && from.numel() == to.numel();
  if (!packed && !cast_is_packed) s.scratch(staged_bytes);
}

void dropout(Sketch& s) {
  s.output(1, s.tensor(0).like(DType::kBool));
  s.output(0, s.tensor(0).like());
}

// One partial result for each chunk of the largest tensor, for every tensor.
void foreach_norm(Sketch& s) {
  constexpr std::int64_t kChunk = 65536;
  const Value::List& tensors = s.argument(0).list();
  std::int64_t chunks = 0;
  for (const Value& item : tensors)
    chunks = std::max(chunks, ceil_div(item.tensor().numel(), kChunk));
  const Bytes partial = item_bytes(accumulator(tensors.at(0).tensor().dtype));
  const Buffer partials = s.temporary(std::ssize(tensors) * chunks * partial);
  s.outputs();
}

}  // namespace

void foreach_elementwise(Sketch& s) {
  const std::string& op = s.call().op;
  if (op.ends_with('_') || op.find("_.") != std::string::npos) s.no_results();
}

void add_elementwise(Table& table) {
  add(table, {"copy_"}, copy);
  add(table, {"native_dropout"}, dropout);
  add(table, {"_foreach_norm"}, foreach_norm);
  add(table, {"relu"}, [](Sketch& s) { s.output(0, s.tensor(0).like()); });
  add(table,
      {"fill_", "zero_", "uniform_", "normal_", "random_", "exponential_", "bernoulli_.float",
       "cauchy_", "geometric_", "log_normal_", "_amp_update_scale_"},
      returns_first_argument);
  add(table,
      {"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_", "_assert_async",
       "_amp_foreach_non_finite_check_and_unscale_"},
      [](Sketch& s) { s.no_results(); });
  add(table,
      {"empty", "empty_strided", "arange", "linspace", "eye", "masked_fill_", "tril", "triu"},
      results_only);
}

}  // namespace memplan::rules
