// Softmax and the losses.
#include "ops/rules/reduce_kernel.h"
#include "ops/rules/rules.h"

namespace memplan::rules {
namespace {

constexpr std::int64_t kNoReduction = 0;

void softmax_backward(Sketch& s) {
  s.outputs();
  const TensorSpec& gradient = s.tensor(0);
  const Buffer product = s.copy(gradient);
  const bool broadcast = !gradient.is_dense() && !gradient.like().is_contiguous();
  const bool follows_output =
      std::count(gradient.strides.begin(), gradient.strides.end(), 0) == gradient.rank();
  const Buffer packed_product =
      s.copy_if(!follows_output && (broadcast || !gradient.like().is_contiguous()), gradient);
  const Buffer packed_output = s.contiguous(s.tensor(1));
}

void nll_loss_2d(Sketch& s) {
  const TensorSpec& input = s.tensor(0);
  const bool reduced = s.argument(3).integer() != kNoReduction;
  const TensorSpec scalar = TensorSpec::contiguous(input.dtype, {});
  s.output(1, scalar);
  s.output(0, reduced ? scalar : TensorSpec::contiguous(input.dtype, s.tensor(1).sizes));
  if (reduced) const Packed packed(s, {0, 2, 1});
}

void nll_loss_2d_backward(Sketch& s) {
  s.output(0, s.tensor(1).packed());
  if (s.argument(4).integer() != kNoReduction) const Packed packed(s, {2, 3});
}

// The kernel allocates its result at the size of the input and then reduces it in place, so a
// scalar loss keeps all that memory.
void reduced_in_place(Sketch& s) {
  const TensorSpec& input = s.tensor(0);
  const TensorSpec& target = s.tensor(1);
  if (s.argument(2).integer() == kNoReduction || input.sizes != target.sizes ||
      s.inferred(0).argument >= 0) {
    s.outputs();
    if (s.argument(2).integer() != kNoReduction)
      s.estimate(0, 2 * (input.bytes() + target.bytes())).reset();
    return;
  }
  const TensorSpec losses = input.like(s.inferred(0).dtype);
  s.output(0, s.inferred(0), s.copy(losses));
  const Buffer each = s.copy(losses);
  sum_kernel(s, losses, {});
}

void huber_loss(Sketch& s) {
  const bool reduced = s.argument(2).integer() != kNoReduction;
  const TensorSpec losses = s.tensor(0).like(s.inferred(0).dtype);
  const Buffer each = s.copy_if(reduced, losses);
  s.outputs();
  if (reduced) sum_kernel(s, losses, {});
}

void binary_cross_entropy(Sketch& s) {
  const TensorSpec losses = s.tensor(0).like();
  const bool reduced = s.argument(3).integer() != kNoReduction;
  s.output(0, reduced ? TensorSpec::contiguous(losses.dtype, {}) : losses, s.copy(losses));
  if (!reduced) return;
  const Buffer total = s.temporary(item_bytes(losses.dtype));
  sum_kernel(s, losses, {});
}

}  // namespace

void add_loss(Table& table) {
  add(table, {"_softmax", "_log_softmax"}, results_then_packed<0>);
  add(table, {"_softmax_backward_data"}, softmax_backward);
  add(table, {"_log_softmax_backward_data"}, results_then_packed<0, 1>);
  add(table, {"nll_loss_forward"}, results_then_packed<0, 1, 2>);
  add(table, {"nll_loss_backward"}, results_then_packed<2, 1, 0, 3>);
  add(table, {"nll_loss2d_forward"}, nll_loss_2d);
  add(table, {"nll_loss2d_backward"}, nll_loss_2d_backward);
  add(table, {"mse_loss", "smooth_l1_loss"}, reduced_in_place);
  add(table, {"huber_loss"}, huber_loss);
  // cuDNN takes only a narrow form of CTC, so the tracer always picks PyTorch's own kernel.
  add(table, {"_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"},
      [](Sketch& s) { s.result(0, {false}); });
  add(table, {"binary_cross_entropy"}, binary_cross_entropy);
  add(table,
      {"mse_loss_backward", "smooth_l1_loss_backward", "huber_loss_backward",
       "binary_cross_entropy_backward"},
      results_only);
}

}  // namespace memplan::rules
