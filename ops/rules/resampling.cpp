// Pooling, interpolation, padding and unfolding. Kernels differ in which memory formats they can
// read without a copy.
#include "ops/rules/rules.h"

namespace memplan::rules {
namespace {

// The kernel takes contiguous or channels-last operands, whichever argument `decider` is closer to.
template <std::size_t decider, std::size_t... arguments>
void in_either_format(Sketch& s) {
  s.outputs();
  const Packed packed(s, {arguments...}, s.tensor(decider).suggests_channels_last());
}

// The kernel handles only contiguous tensors, so a result in another memory format is written to a
// temporary and then copied.
template <std::size_t... arguments>
void through_copies(Sketch& s) {
  s.outputs();
  const Buffer first = s.contiguous(s.inferred(0));
  const Buffer second = s.inferred().size() > 1 ? s.contiguous(s.inferred(1)) : Buffer();
  const Packed packed(s, {arguments...});
}

void adaptive_max_pool_backward(Sketch& s) {
  s.outputs();
  const Packed packed(s, {0, 2});
  const Buffer result = s.contiguous(s.inferred(0));
}

template <bool reads_channels_last>
void adaptive_avg_pool(Sketch& s) {
  const TensorSpec& input = s.tensor(0);
  const bool last = reads_channels_last && input.suggests_channels_last();
  const bool batched = input.rank() == (reads_channels_last ? 4 : 5);
  const Buffer packed = batched ? s.contiguous(input, last) : Buffer();
  s.output(0, s.inferred(0).packed(last));
}

void adaptive_avg_pool_2d_backward(Sketch& s) {
  const bool last = s.tensor(1).suggests_channels_last();
  s.output(0, s.tensor(1).packed(last));
  if (!last) const Packed gradient(s, {0});
}

void upsample_backward_2d(Sketch& s) {
  s.outputs();
  if (s.argument(1).dims() == Dims(s.inferred(0).sizes.begin() + 2, s.inferred(0).sizes.end()))
    return;
  const Packed gradient(s, {0}, s.tensor(0).suggests_channels_last());
}

void upsample_backward_through_copies(Sketch& s) {
  s.outputs();
  const Packed gradient(s, {0});
  const Buffer result = s.contiguous(s.inferred(0));
}

void reflection_pad_2d(Sketch& s) {
  s.output(0, s.inferred(0).packed());
  const Packed input(s, {0});
}

void reflection_pad_2d_backward(Sketch& s) {
  s.output(0, s.tensor(1).packed());
  const Packed gradient(s, {0});
}

// The result starts out as large as the input, and grows only if it must.
void unfold_or_fold(Sketch& s) {
  Buffer memory = s.copy(s.tensor(0));
  const Packed input(s, {0});
  if (s.inferred(0).numel() > s.tensor(0).numel()) memory = s.copy(s.inferred(0));
  s.output(0, s.inferred(0).packed(), std::move(memory));
}

Buffer copy_if_broadcast(Sketch& s, const TensorSpec& t) {
  return s.copy_if(std::count(t.strides.begin(), t.strides.end(), 0) > 0 && !t.is_contiguous(), t);
}

void cudnn_grid_sampler(Sketch& s) {
  const TensorSpec& input = s.tensor(0);
  const TensorSpec& grid = s.tensor(1);
  const Buffer packed_input = copy_if_broadcast(s, input);
  const Packed packed(s, {1});
  s.output(0, TensorSpec::contiguous(input.dtype,
                                     {input.size(0), input.size(1), grid.size(1), grid.size(2)}));
}

void cudnn_grid_sampler_backward(Sketch& s) {
  const Buffer packed_input = copy_if_broadcast(s, s.tensor(0));
  const Packed packed(s, {1});
  const Buffer packed_gradient = copy_if_broadcast(s, s.tensor(2));
  s.output(0, s.tensor(0).packed());
  s.output(1, s.tensor(1).packed());
}

void contiguous_result(Sketch& s) { s.output(0, s.inferred(0).packed()); }

}  // namespace

void add_resampling(Table& table) {
  add(table,
      {"max_pool2d_with_indices", "avg_pool2d", "max_pool3d_with_indices", "upsample_nearest2d",
       "_upsample_nearest_exact2d"},
      in_either_format<0, 0>);
  add(table, {"max_pool2d_with_indices_backward", "avg_pool2d_backward"},
      in_either_format<1, 1, 0>);
  add(table, {"max_pool3d_with_indices_backward"}, in_either_format<1, 0>);
  add(table, {"avg_pool3d"}, results_then_packed<0>);
  add(table, {"adaptive_max_pool2d", "upsample_nearest3d", "_upsample_nearest_exact3d"},
      through_copies<0>);
  add(table, {"adaptive_max_pool2d_backward", "adaptive_max_pool3d_backward"},
      adaptive_max_pool_backward);
  add(table, {"_adaptive_avg_pool2d"}, adaptive_avg_pool<true>);
  add(table, {"_adaptive_avg_pool3d"}, adaptive_avg_pool<false>);
  add(table, {"_adaptive_avg_pool2d_backward"}, adaptive_avg_pool_2d_backward);
  add(table,
      {"upsample_nearest2d_backward", "_upsample_nearest_exact2d_backward",
       "upsample_bilinear2d_backward"},
      upsample_backward_2d);
  add(table, {"upsample_trilinear3d_backward"}, upsample_backward_through_copies);
  add(table,
      {"adaptive_max_pool3d", "avg_pool3d_backward", "_adaptive_avg_pool3d_backward",
       "upsample_nearest1d", "_upsample_nearest_exact1d", "upsample_nearest1d_backward",
       "_upsample_nearest_exact1d_backward", "upsample_nearest3d_backward",
       "_upsample_nearest_exact3d_backward", "upsample_linear1d_backward",
       "upsample_bicubic2d_backward", "_upsample_bicubic2d_aa_backward",
       "_upsample_bilinear2d_aa_backward", "reflection_pad1d", "reflection_pad1d_backward",
       "reflection_pad3d"},
      results_then_packed<0>);
  add(table, {"_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"}, through_copies<0>);
  add(table, {"reflection_pad2d"}, reflection_pad_2d);
  add(table, {"reflection_pad2d_backward"}, reflection_pad_2d_backward);
  add(table, {"cudnn_grid_sampler"}, cudnn_grid_sampler);
  add(table, {"cudnn_grid_sampler_backward"}, cudnn_grid_sampler_backward);
  add(table, {"im2col", "col2im"}, unfold_or_fold);
  add(table, {"replication_pad2d_backward", "replication_pad3d_backward"}, contiguous_result);
  add(table,
      {"upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d",
       "replication_pad1d", "replication_pad2d", "replication_pad3d", "replication_pad1d_backward",
       "grid_sampler_2d", "grid_sampler_3d", "grid_sampler_2d_backward",
       "grid_sampler_3d_backward"},
      results_only);
}

}  // namespace memplan::rules
