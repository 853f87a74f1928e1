// Convolutions, plain and transposed.
#include "ops/rules/cudnn_workspace.h"
#include "ops/rules/reduce_kernel.h"
#include "ops/rules/rules.h"

namespace memplan::rules {
namespace {

// The version of cuDNN under which the workspaces in ops/profiles were measured.
constexpr int kMeasuredCudnn = 91900;

struct Geometry {
  Dims stride;
  Dims padding;
  Dims dilation;
  std::int64_t groups = 1;

  // One value may stand for every dimension.
  static std::int64_t along(const Dims& values, std::size_t dim) {
    return values.at(values.size() == 1 ? 0 : dim);
  }
};

bool runs_channels_last(const TensorSpec& input, const TensorSpec& weight) {
  return input.dtype != DType::kF64 &&
         (input.suggests_channels_last() || weight.suggests_channels_last());
}

// `output_padding` is given for a transposed convolution.
Dims output_sizes(const TensorSpec& input, const TensorSpec& weight, const Geometry& geometry,
                  const std::optional<Dims>& output_padding = std::nullopt) {
  Dims sizes{input.size(0), output_padding ? weight.size(1) * geometry.groups : weight.size(0)};
  for (std::size_t i = 0; i + 2 < input.sizes.size(); ++i) {
    const std::int64_t reach =
        Geometry::along(geometry.dilation, i) * (weight.sizes.at(i + 2) - 1) + 1;
    const std::int64_t padding = 2 * Geometry::along(geometry.padding, i);
    const std::int64_t stride = Geometry::along(geometry.stride, i);
    const std::int64_t length = input.sizes[i + 2];
    sizes.push_back(output_padding ? (length - 1) * stride - padding + reach +
                                         Geometry::along(*output_padding, i)
                                   : (length + padding - reach) / stride + 1);
  }
  return sizes;
}

// `input` and `output` are those of the plain convolution; a transposed one runs it backwards.
Convolution describe(const Sketch& s, const Dims& input, const TensorSpec& weight,
                     const Dims& output, const Geometry& geometry, bool channels_last) {
  const auto spatial = [](const Dims& sizes) {
    std::array<std::int64_t, 3> three{1, 1, 1};
    std::copy_backward(sizes.end() - std::min<std::ptrdiff_t>(std::ssize(sizes) - 2, 3),
                       sizes.end(), three.end());
    return three;
  };
  const MathFlags& flags = s.flags();
  AlgorithmChoice choice = AlgorithmChoice::kHeuristic;
  if (flags.deterministic || flags.cudnn_deterministic) choice = AlgorithmChoice::kDeterministic;
  if (!is_half(weight.dtype) && (!flags.tf32 || weight.dtype == DType::kF64))
    choice = AlgorithmChoice::kNoTf32;
  return {weight.dtype,
          channels_last,
          choice,
          input.at(0),
          input.at(1),
          output.at(1),
          geometry.groups,
          spatial(input),
          spatial(output),
          spatial(weight.sizes),
          geometry.stride.back(),
          geometry.dilation.back()};
}

void run_cudnn(Sketch& s, const Convolution& convolution, ConvolutionPass pass) {
  const bool benchmarked = s.flags().cudnn_benchmark;
  if (benchmarked && s.is_first_call()) {
    Convolution trial = convolution;
    trial.choice = AlgorithmChoice::kBenchmark;
    const WorkspaceEstimate largest = estimate_workspace(trial, pass);
    s.estimate(largest.bytes, largest.upper_bytes, true).reset();
    s.step(StepKind::kEmptyCache);
  }
  const WorkspaceEstimate workspace = estimate_workspace(convolution, pass);
  const Target& target = s.target();
  const bool same_library = target.gpu.capability() == 90 && target.cudnn == kMeasuredCudnn;
  if (workspace.measured && same_library && !benchmarked) {
    s.temporary(workspace.bytes, true).reset();
  } else {
    s.estimate(workspace.bytes, workspace.upper_bytes * (same_library && !benchmarked ? 1 : 2),
               true)
        .reset();
  }
}

void forward(Sketch& s) {
  const Geometry geometry{s.argument(3).dims(), s.argument(2).dims(), s.argument(4).dims(),
                          s.argument(5).integer()};
  const TensorSpec& input = s.tensor(0);
  const TensorSpec& weight = s.tensor(1);
  const bool last = runs_channels_last(input, weight);
  const Dims sizes = output_sizes(input, weight, geometry);
  if (s.output(0, TensorSpec::laid_out(input.dtype, sizes, last)).numel() == 0) return;
  const Packed packed(s, {1, 0}, last);
  run_cudnn(s, describe(s, input.sizes, weight, sizes, geometry, last), ConvolutionPass::kForward);
}

void transposed_forward(Sketch& s) {
  const Geometry geometry{s.argument(4).dims(), s.argument(2).dims(), s.argument(5).dims(),
                          s.argument(6).integer()};
  const TensorSpec& input = s.tensor(0);
  const TensorSpec& weight = s.tensor(1);
  const bool last = runs_channels_last(input, weight);
  const Dims sizes = output_sizes(input, weight, geometry, s.argument(3).dims());
  s.output(0, TensorSpec::laid_out(input.dtype, sizes, last));
  const Packed packed(s, {1, 0}, last);
  run_cudnn(s, describe(s, sizes, weight, input.sizes, geometry, last),
            ConvolutionPass::kInputGradient);
}

void depthwise_forward(Sketch& s) {
  const Geometry geometry{s.argument(4).dims(), s.argument(5).dims(), s.argument(6).dims()};
  const Packed packed(s, {0, 1, 3});
  s.output(0, TensorSpec::contiguous(s.tensor(0).dtype,
                                     output_sizes(s.tensor(0), s.tensor(1), geometry)));
}

// A contiguous depthwise convolution goes to cuDNN only for the fp16 shapes where that is faster.
bool cudnn_takes_depthwise(const TensorSpec& input, const TensorSpec& weight,
                           const Geometry& geometry) {
  const auto is_one = [](std::int64_t value) { return value == 1; };
  const std::int64_t stride = geometry.stride.back();
  const std::int64_t channels = input.size(1);
  const bool flat = input.rank() == 3 || input.size(2) == 1;
  if (input.dtype != DType::kF16 || input.rank() == 5 || channels < 32 ||
      !std::all_of(geometry.dilation.begin(), geometry.dilation.end(), is_one) ||
      (!flat && geometry.stride.front() != stride)) {
    return false;
  }
  if (flat && stride == 1) return true;
  const std::int64_t filter = weight.size(-1);
  const std::int64_t width = input.size(-1);
  if ((weight.rank() == 3 ? 1 : weight.size(2)) != filter ||
      (filter != 1 && filter != 3 && filter != 5) || width < 7)
    return false;
  if (stride != 2) return stride == 1;
  if (input.size(0) == 1) return filter > 1 || width <= 28;
  if (filter == 1) return input.size(0) <= 16 && channels >= 128 && width <= 7;
  return channels >= 512 || (channels >= 256 && width >= 28);
}

void bias_gradient(Sketch& s, const TensorSpec& gradient) {
  s.output_if(s.argument(10).list().at(2).flag(), 2,
              TensorSpec::contiguous(gradient.dtype, {gradient.size(1)}));
  Dims others{0};
  for (std::int64_t dim = 2; dim < gradient.rank(); ++dim) others.push_back(dim);
  if (s.argument(10).list().at(2).flag()) sum_kernel(s, gradient, others);
}

void backward(Sketch& s) {
  const TensorSpec& gradient = s.tensor(0);
  const TensorSpec& input = s.tensor(1);
  const TensorSpec& weight = s.tensor(2);
  const Geometry geometry{s.argument(4).dims(), s.argument(5).dims(), s.argument(6).dims(),
                          s.argument(9).integer()};
  const bool transposed = s.argument(7).flag();
  const bool for_input = s.argument(10).list().at(0).flag();
  const bool for_weight = s.argument(10).list().at(1).flag();
  const bool last = runs_channels_last(input, weight);
  const bool depthwise = !transposed && geometry.groups > 1 && geometry.groups == input.size(1);
  const bool lacks_dtype = input.dtype == DType::kBF16 && s.target().gpu.major < 8;
  if (input.numel() == 0 || (!depthwise && (s.flags().cudnn_disabled || lacks_dtype))) {
    unknown_temporaries(s);
    return;
  }

  const Buffer line = input.rank() == 3 ? s.contiguous(input) : Buffer();
  if (depthwise &&
      (s.flags().cudnn_disabled || !(last || cudnn_takes_depthwise(input, weight, geometry)))) {
    {
      const Buffer packed_input = input.rank() > 3 ? s.contiguous(input) : Buffer();
      const Packed packed(s, {0});
      s.output_if(for_weight && input.rank() < 5, 1, weight.packed());
    }
    const Packed packed_weight(s, {2});
    s.output_if(for_input, 0, input.packed());
    if (input.rank() == 5) s.output_if(for_weight, 1, weight.packed());
  } else {
    const Buffer packed_input =
        for_weight && input.rank() > 3 ? s.contiguous(input, last) : Buffer();
    const Packed packed(s, {0}, last);
    const Convolution convolution = describe(s, (transposed ? gradient : input).sizes, weight,
                                             (transposed ? input : gradient).sizes, geometry, last);
    s.output_if(for_input, 0, input.packed(last));
    if (for_input) {
      const Packed packed_weight(s, {2}, last);
      run_cudnn(s, convolution,
                transposed ? ConvolutionPass::kForward : ConvolutionPass::kInputGradient);
    }
    s.output_if(for_weight, 1, weight.packed(last));
    if (for_weight) run_cudnn(s, convolution, ConvolutionPass::kWeightGradient);
  }
  bias_gradient(s, gradient);
}

}  // namespace

void add_convolution(Table& table) {
  add(table, {"cudnn_convolution"}, forward);
  add(table, {"cudnn_convolution_transpose"}, transposed_forward);
  add(table, {"_conv_depthwise2d", "conv_depthwise3d"}, depthwise_forward);
  add(table, {"convolution_backward"}, backward);
}

}  // namespace memplan::rules
