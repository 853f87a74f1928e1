// Layer, RMS, group and batch normalization.
#include <bit>

#include "ops/rules/reduce_kernel.h"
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
  const Packed packed(s, {0, 2});
  s.output(0, s.tensor(0).packed());
  s.output(1, row_statistic(s.tensor(0), s.argument(1)));
}

void layer_norm(Sketch& s) {
  const Packed packed(s, {0, 2, 3});
  s.output(0, s.tensor(0).packed());
  s.output(1, row_statistic(s.tensor(0), s.argument(1)));
  s.output(2, row_statistic(s.tensor(0), s.argument(1)));
}

// With very many narrow rows, the weights' gradients are summed in two passes.
void sum_weight_gradients(Sketch& s, const TensorSpec& input, const Value& normalized_shape,
                          int gradients) {
  const std::int64_t width = product(normalized_shape.dims());
  const std::int64_t rows = width > 0 ? input.numel() / width : 0;
  if (gradients == 0 || rows <= 65536 || width / 32 >= s.target().gpu.multiprocessors / 2) return;
  const std::int64_t columns = ceil_div(width, 32);
  const TensorSpec partial =
      TensorSpec::contiguous(input.dtype, {std::min(ceil_div(rows, 32), 32768 / columns), width});
  const Buffer first = s.copy(partial);
  const Buffer second = s.copy_if(gradients > 1, partial);
  for (int i = 0; i < gradients; ++i) {
    const Buffer total = s.temporary(width * item_bytes(input.dtype));
    sum_kernel(s, partial, {0});
  }
}

template <std::size_t weight, std::size_t parameters>
void row_norm_backward(Sketch& s) {
  const Value::List& wanted = s.argument(weight + parameters).list();
  const Packed input(s, {1, weight});
  const Buffer bias = parameters > 1 ? s.contiguous(s.tensor(weight + 1)) : Buffer();
  s.output_if(wanted.at(0).flag(), 0, s.tensor(1).packed());
  int gradients = 0;
  for (std::size_t i = 0; i < parameters; ++i) {
    const bool made = wanted.at(i + 1).flag() && s.tensor(weight + i).defined();
    s.output_if(made, i + 1, s.tensor(weight + i).packed());
    gradients += made ? 1 : 0;
  }
  const Packed gradient(s, {0});
  sum_weight_gradients(s, s.tensor(1), s.argument(2), gradients);
}

void group_norm(Sketch& s) {
  const TensorSpec& input = s.tensor(0);
  const std::int64_t batch = s.argument(3).integer();
  const TensorSpec statistic =
      TensorSpec::contiguous(input.dtype, {batch, s.argument(6).integer()});
  s.output(0, input.packed());
  s.output(1, statistic);
  s.output(2, statistic);
  if (s.argument(5).integer() == 1 || (!s.tensor(1).defined() && !s.tensor(2).defined())) return;
  const Bytes per_channel = batch * s.argument(4).integer() * item_bytes(accumulator(input.dtype));
  const Buffer scales = s.temporary(per_channel);
  s.scratch(per_channel);
}

void group_norm_backward(Sketch& s) {
  const TensorSpec& input = s.tensor(1);
  const TensorSpec& weight = s.tensor(4);
  const Value::List& wanted = s.argument(9).list();
  const std::int64_t channels = s.argument(6).integer();
  const TensorSpec parameter =
      TensorSpec::contiguous(weight.defined() ? weight.dtype : input.dtype, {channels});
  s.output_if(wanted.at(0).flag(), 0, input.packed());
  s.output_if(wanted.at(1).flag(), 1, parameter);
  s.output_if(wanted.at(2).flag(), 2, parameter);

  const Bytes per_sample = s.argument(5).integer() * item_bytes(accumulator(input.dtype));
  const Buffer weighted_sums = s.temporary(per_sample * channels);
  const Buffer sums = s.temporary(per_sample * channels);
  if (!wanted.at(0).flag()) return;
  Buffer scales;
  const Buffer slopes = s.temporary(per_sample * s.argument(8).integer());
  const Buffer offsets = s.temporary(per_sample * s.argument(8).integer());
  if (weight.defined() && s.argument(7).integer() > 1) scales = s.temporary(per_sample * channels);
}

void weight_norm(Sketch& s) {
  s.output(0, s.tensor(0).packed());
  s.output(1, s.tensor(1).like(accumulator(s.tensor(1).dtype)));
}

TensorSpec per_channel(const TensorSpec& input) {
  return TensorSpec::contiguous(accumulator(input.dtype), {input.size(1)});
}

bool has_channels_innermost(const TensorSpec& t) {
  return t.is_channels_last() || (t.is_contiguous() && t.stride(1) == 1);
}

// The channels-last kernels split a channel among thread blocks only if there would be 8 or more.
void reduce_channels_last(Sketch& s, const TensorSpec& input, std::int64_t values_per_channel) {
  const auto floor_power = [](std::int64_t n) {
    return static_cast<std::int64_t>(
        std::bit_floor(static_cast<std::uint64_t>(std::max<std::int64_t>(n, 1))));
  };
  const std::int64_t channels = input.size(1);
  const std::int64_t rows = input.numel() / std::max<std::int64_t>(channels, 1);
  const std::int64_t height = std::min(floor_power(ceil_div(rows, 16)),
                                       512 / std::min<std::int64_t>(floor_power(channels), 32));
  const std::int64_t width = std::min(floor_power(channels), 512 / height);
  const std::int64_t sharers = std::min<std::int64_t>(ceil_div(rows, height * 16), 128);
  if (sharers < 8) return;
  const Buffer partial_sums =
      s.temporary(values_per_channel * sharers * per_channel(input).bytes());
  s.scratch(4 * ceil_div(channels, width));
}

template <std::size_t training_argument>
void batch_norm(Sketch& s) {
  const TensorSpec& input = s.tensor(0);
  s.output(0, input.like());
  s.output(1, per_channel(input));
  s.output(2, per_channel(input));
  const bool last =
      input.is_contiguous() ? input.stride(1) == 1 : input.rank() == 4 && input.is_channels_last();
  const bool general = !last && !input.is_contiguous();
  if (s.argument(training_argument).flag() && last) {
    reduce_channels_last(s, input, 4);
  } else if (s.argument(training_argument).flag() && general) {
    const TensorSpec wide = input.like(accumulator(input.dtype));
    const Buffer widened = s.copy_if(is_half(input.dtype), wide);
    Dims others(input.sizes.size() - 1);
    for (std::size_t i = 1; i < others.size(); ++i) others[i] = static_cast<std::int64_t>(i) + 1;
    reduce_kernel(s, is_half(input.dtype) ? wide : input, others, kWelford);
  }
  if (!general) return;
  const Buffer unit_weight =
      s.temporary(s.tensor(1).defined() ? 0 : item_bytes(accumulator(input.dtype)));
  s.scratch(s.tensor(2).defined() ? 0 : item_bytes(accumulator(input.dtype)));
}

// Whether the dimensions after the channels can be seen as one.
bool flattens_in_place(const TensorSpec& t) {
  std::int64_t expected = -1;
  for (std::int64_t dim = t.rank() - 1; dim >= 2; --dim) {
    if (t.size(dim) == 1) continue;
    if (expected >= 0 && t.stride(dim) != expected) return false;
    expected = t.stride(dim) * t.size(dim);
  }
  return true;
}

void batch_norm_backward(Sketch& s) {
  const TensorSpec& gradient = s.tensor(0);
  const TensorSpec& input = s.tensor(1);
  const bool training = s.argument(7).flag();
  const Value::List& wanted = s.argument(9).list();
  const auto parameter_gradients = [&] {
    for (const std::size_t i : {1U, 2U})
      s.output_if(wanted.at(i).flag() && s.tensor(2).defined(), i, s.tensor(2).packed());
  };
  const bool reduces = training || wanted.at(1).flag() || wanted.at(2).flag();
  if (reduces && wanted.at(0).flag() && !has_channels_innermost(input)) {
    const Buffer flat_input = s.copy_if(!flattens_in_place(input), input);
    const Buffer flat_gradient = s.copy_if(!flattens_in_place(gradient), gradient);
    s.output(0, input.packed());
    parameter_gradients();
    return;
  }
  const TensorSpec statistic = per_channel(input);
  const Buffer inverse_deviation = s.copy_if(s.tensor(6).numel() == 0, statistic);
  Buffer sums;
  Buffer weighted_sums;
  s.result(2, {TensorSpec{}});
  if (reduces) {
    const bool last = has_channels_innermost(input) && has_channels_innermost(gradient);
    const Buffer flat_input = s.copy_if(!last && !flattens_in_place(input), input);
    const Buffer flat_gradient = s.copy_if(!last && !flattens_in_place(gradient), gradient);
    sums = s.copy_if(last || wanted.at(0).flag(), statistic);
    weighted_sums = s.copy_if(last || wanted.at(0).flag(), statistic);
    parameter_gradients();
    if (last) reduce_channels_last(s, input, 2);
  }
  s.output_if(wanted.at(0).flag(), 0, training ? input.like() : gradient.like());
}

// cuDNN's channels-last kernels keep `per_tile` bytes for each tile of 64 channels by
// `rows_per_tile` rows.
Bytes cudnn_tiles(const TensorSpec& input, std::int64_t rows_per_tile, Bytes per_tile,
                  Bytes header) {
  if (!input.suggests_channels_last()) return 0;
  const std::int64_t columns = ceil_div(input.size(1), 64);
  return header + columns * (4 + per_tile * ceil_div(input.numel() / input.size(1), rows_per_tile));
}

void cudnn_batch_norm(Sketch& s) {
  const TensorSpec& input = s.tensor(0);
  const bool training = s.argument(5).flag();
  const TensorSpec statistic =
      TensorSpec::contiguous(s.tensor(1).dtype, {training ? input.size(1) : 0});
  s.output(0, input.packed(input.suggests_channels_last()));
  s.output(1, statistic);
  s.output(2, statistic);
  s.output(3, TensorSpec::contiguous(DType::kU8, {0}));
  if (training) s.scratch(cudnn_tiles(input, is_half(input.dtype) ? 160 : 64, 516, 1072));
}

void cudnn_batch_norm_backward(Sketch& s) {
  const TensorSpec& input = s.tensor(0);
  const bool last = input.suggests_channels_last();
  const Packed gradient(s, {1}, last);
  s.output(0, input.packed(last));
  s.output(1, s.tensor(2).packed());
  s.output(2, s.tensor(2).packed());
  s.scratch(cudnn_tiles(input, 96, 512, 1056));
}

// SyncBatchNorm's kernels, which have no shape functions. Their scratch is at most a few sums for
// each channel and thread block.
TensorSpec channel_sums(const TensorSpec& input) {
  return TensorSpec::contiguous(accumulator(input.dtype), {input.size(1)});
}

void sync_statistics(Sketch& s) {
  const TensorSpec sums = s.output(0, channel_sums(s.tensor(0)));
  s.output(1, channel_sums(s.tensor(0)));
  s.estimate(0, 1024 * sums.bytes()).reset();
}

template <std::size_t input>
void sync_elements(Sketch& s) {
  s.output(0, s.tensor(input).like());
}

void sync_backward_sums(Sketch& s) {
  const TensorSpec sums = channel_sums(s.tensor(1));
  for (const std::size_t index : {0U, 1U}) s.output_if(s.argument(5).flag(), index, sums);
  for (const std::size_t index : {2U, 3U})
    s.output_if(s.argument(4 + index).flag(), index, sums.like(s.tensor(4).dtype));
  s.estimate(0, 1024 * sums.bytes()).reset();
}

}  // namespace

void add_normalization(Table& table) {
  add(table, {"batch_norm_stats", "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"},
      sync_statistics);
  add(table, {"batch_norm_elemt"}, sync_elements<0>);
  add(table, {"batch_norm_backward_reduce"}, sync_backward_sums);
  add(table, {"batch_norm_backward_elemt"}, sync_elements<1>);
  add(table, {"_fused_rms_norm"}, rms_norm);
  add(table, {"_fused_rms_norm_backward"}, row_norm_backward<4, 1>);
  add(table, {"native_layer_norm"}, layer_norm);
  add(table, {"native_layer_norm_backward"}, row_norm_backward<5, 2>);
  add(table, {"native_group_norm"}, group_norm);
  add(table, {"native_group_norm_backward"}, group_norm_backward);
  add(table, {"native_batch_norm", "_native_batch_norm_legit"}, batch_norm<5>);
  add(table, {"_native_batch_norm_legit.no_stats"}, batch_norm<3>);
  add(table, {"native_batch_norm_backward"}, batch_norm_backward);
  add(table, {"cudnn_batch_norm"}, cudnn_batch_norm);
  add(table, {"cudnn_batch_norm_backward"}, cudnn_batch_norm_backward);
  add(table, {"_weight_norm_interface"}, weight_norm);
  add(table, {"_weight_norm_interface_backward"}, results_only);
}

}  // namespace memplan::rules
