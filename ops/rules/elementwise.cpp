// Factories, copies, and the foreach and fused optimizer kernels.
#include "ops/rules/rules.h"

namespace memplan::rules {
namespace {

void returns_first_argument(Sketch& s) {
  TensorSpec self = s.tensor(0);
  self.argument = 0;
  self.offset = 0;
  s.result(0, {std::move(self)});
}

// A copy between host and device needs a temporary, unless both sides are dense and have the same
// strides and dtype.
void copy(Sketch& s) {
  const TensorSpec& to = s.tensor(0);
  const TensorSpec& from = s.tensor(1);
  returns_first_argument(s);
  if (to.on_device() == from.on_device() || to.numel() == 0) return;
  const bool same_strides =
      (to.is_contiguous() && from.is_contiguous() && to.numel() == from.numel()) ||
      (to.is_dense() && to.sizes == from.sizes && to.strides == from.strides);
  const bool same_dtype = to.dtype == from.dtype;
  if (same_strides && same_dtype) return;

  // The device converts for a non-blocking copy; otherwise the host does.
  const bool device_converts = s.argument(2).flag();
  const DType sent_dtype = device_converts == from.on_device() ? to.dtype : from.dtype;
  const TensorSpec& resident = to.on_device() ? to : from;
  const Bytes sent_bytes = to.numel() * item_bytes(sent_dtype);
  const bool converted = sent_dtype != resident.dtype;
  const bool packed = resident.is_contiguous() && resident.numel() == to.numel();
  if (to.on_device()) {
    if (converted || !packed) s.scratch(sent_bytes);
    return;
  }
  const Buffer cast = s.temporary(converted ? from.numel() * item_bytes(sent_dtype) : 0);
  const bool cast_is_packed =
      converted && from.like().is_contiguous() && from.numel() == to.numel();
  if (!packed && !cast_is_packed) s.scratch(sent_bytes);
}

void dropout(Sketch& s) {
  s.output(1, s.tensor(0).like(DType::kBool));
  s.output(0, s.tensor(0).like());
}

// The kernel works in tiles of 65,536 elements. Every tensor gets as many partial results as the
// largest has tiles.
void foreach_norm(Sketch& s) {
  constexpr std::int64_t kTile = 65536;
  const Value::List& tensors = s.argument(0).list();
  std::int64_t tiles = 0;
  for (const Value& item : tensors) tiles = std::max(tiles, ceil_div(item.tensor().numel(), kTile));
  const Bytes partial = item_bytes(accumulator(tensors.at(0).tensor().dtype));
  const Buffer partials = s.temporary(std::ssize(tensors) * tiles * partial);
  s.outputs();
}

// Several dimensions are rolled one at a time, each from the last result.
void roll(Sketch& s) {
  const TensorSpec& input = s.tensor(0);
  const std::size_t passes = std::max<std::size_t>(s.argument(2).list().size(), 1);
  std::vector<Buffer> results;
  for (std::size_t pass = 0; pass < passes; ++pass) {
    const Buffer packed = pass == 0 ? s.contiguous(input) : Buffer();
    results.push_back(s.copy(input));
  }
  s.output(0, input.packed(), std::move(results.back()));
  while (!results.empty()) results.pop_back();
}

void bernoulli_from_tensor(Sketch& s) {
  returns_first_argument(s);
  const TensorSpec& chance = s.tensor(1);
  const DType wanted = s.tensor(0).dtype == DType::kF64 ? DType::kF64 : DType::kF32;
  if (chance.dtype != wanted) s.scratch(chance.like(wanted).bytes());
}

// Only the CPU kernel fills the second result.
void log_sigmoid(Sketch& s) {
  s.output(0, s.tensor(0).packed());
  s.output(1, TensorSpec::contiguous(s.tensor(0).dtype, {0}));
}

void power_of_number(Sketch& s) {
  s.outputs();
  s.scratch(8);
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
  add(table, {"roll"}, roll);
  add(table, {"log_sigmoid_forward"}, log_sigmoid);
  add(table, {"bernoulli_.Tensor"}, bernoulli_from_tensor);
  add(table, {"pow.Scalar"}, power_of_number);
  // Elementwise or plain copies, though PyTorch does not tag them so.
  add(table,
      {"empty",
       "empty_strided",
       "arange",
       "linspace",
       "logspace",
       "eye",
       "tril",
       "triu",
       "tril_",
       "triu_",
       "tril_indices",
       "triu_indices",
       "cat",
       "flip",
       "masked_fill_",
       "where",
       "complex",
       "polar",
       "floor_divide",
       "rsub",
       "channel_shuffle",
       "linalg_cross",
       "native_dropout_backward",
       "_prelu_kernel",
       "_prelu_kernel_backward",
       "glu",
       "glu_backward",
       "gelu",
       "gelu_",
       "gelu_backward",
       "elu",
       "elu_",
       "elu_backward",
       "hardshrink",
       "hardshrink_backward",
       "hardsigmoid",
       "hardsigmoid_",
       "hardsigmoid_backward",
       "hardswish",
       "hardswish_",
       "hardswish_backward",
       "hardtanh",
       "hardtanh_",
       "hardtanh_backward",
       "leaky_relu",
       "leaky_relu_",
       "leaky_relu_backward",

       "log_sigmoid_backward",
       "mish",
       "mish_",
       "mish_backward",
       "softplus",
       "softplus_backward",
       "softshrink",
       "softshrink_backward",
       "threshold",
       "threshold_",
       "threshold_backward"},
      results_only);
}

}  // namespace memplan::rules
