#include "ops/op_time.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "core/errors.h"

namespace memplan {
namespace {

constexpr double kLaunchSeconds = 2e-6;
// The share of the GPU's peak rate, of arithmetic or of memory, that a well-tuned kernel reaches.
constexpr double kTunedShare = 0.92;

struct Arithmetic {
  double flops = 0;
  double efficiency = 1;
};

double count(const TensorSpec& tensor) { return static_cast<double>(tensor.numel()); }

bool has(const OpCall& call, std::string_view word) {
  return call.op.find(word) != std::string::npos;
}

const TensorSpec& operand(const OpCall& call, std::size_t index) {
  return call.arguments.at(index).tensor();
}

Arithmetic attention(const OpCall& call) {
  const bool backward = has(call, "backward");
  const TensorSpec& query = operand(call, backward ? 1 : 0);
  const TensorSpec& key = operand(call, backward ? 2 : 1);
  // is_causal is the flag after dropout_p.
  const auto dropout = std::ranges::find_if(
      call.arguments, [](const Value& v) { return std::holds_alternative<double>(v.held); });
  const auto causal = std::find_if(dropout, call.arguments.end(), [](const Value& v) {
    return std::holds_alternative<bool>(v.held);
  });
  const double share = causal != call.arguments.end() && causal->flag() ? 0.5 : 1;
  const double flops =
      (backward ? 10 : 4) * count(query) * static_cast<double>(key.size(-2)) * share;
  if (!is_half(query.dtype)) return {flops, 0.5};
  const double best = has(call, "cudnn") ? 0.72 : has(call, "flash") ? 0.42 : 0.2;
  return {flops, best * (backward ? 0.87 : 1) * (query.size(-1) < 128 ? 0.8 : 1)};
}

Arithmetic convolution(const OpCall& call, const Footprint& footprint) {
  const bool backward = has(call, "backward");
  const TensorSpec& weight = operand(call, backward ? 2 : 1);
  const bool transposed = backward ? call.arguments.at(7).flag() : has(call, "transpose");
  const TensorSpec& output = backward ? operand(call, 0) : footprint.results.at(0).tensor();
  const TensorSpec& sliding = transposed ? operand(call, backward ? 1 : 0) : output;
  const double passes = backward ? call.arguments.at(10).list().at(0).number() +
                                       call.arguments.at(10).list().at(1).number()
                                 : 1;
  return {2 * passes * count(sliding) * count(weight) /
              static_cast<double>(std::max<std::int64_t>(weight.size(0), 1)),
          0.3};
}

// The fast 16-bit kernels load rows 16 bytes at a time.
bool is_aligned(const TensorSpec& matrix) {
  return std::ranges::all_of(matrix.strides, [](std::int64_t s) { return s == 1 || s % 8 == 0; });
}

Arithmetic arithmetic(const OpCall& call, const Footprint& footprint) {
  const std::string_view name = std::string_view(call.op).substr(0, call.op.find('.'));
  if (has(call, "_scaled_dot_product")) return attention(call);
  if (has(call, "convolution") || has(call, "conv_depthwise")) return convolution(call, footprint);
  if (has(call, "_cudnn_rnn")) {
    double weights = 0;
    for_each_tensor(call.arguments.at(1), [&](const TensorSpec& t) { weights += count(t); });
    const TensorSpec& input = operand(call, 0);
    return {(has(call, "backward") ? 4 : 2) * weights * count(input) /
                static_cast<double>(input.size(-1)),
            0.2};
  }
  if (!name.ends_with("mm") && !name.ends_with("mm_")) return {};
  const std::size_t first = has(call, "add") ? 1 : 0;
  const TensorSpec& left = operand(call, first);
  const TensorSpec& right = operand(call, first + 1);
  const bool is_slow =
      is_half(left.dtype) && !(is_aligned(left) && is_aligned(right) && right.size(-1) % 8 == 0);
  return {2 * count(left) * static_cast<double>(right.size(-1)), is_slow ? 0.2 : kTunedShare};
}

double share_of_bandwidth(const OpCall& call, bool is_strided) {
  // Kernels that slide a window over an image compute each address, or first change the memory
  // format, so they reach less of the bandwidth.
  if (has(call, "_pool") || has(call, "upsample")) return 0.3;
  if (has(call, "convolution") || has(call, "conv_depthwise")) return 0.5;
  // Kernels that broadcast, cast or read with strides cannot use vector loads.
  return is_strided ? 0.65 : kTunedShare;
}

}  // namespace

OpTime roofline(double flops, double traffic_bytes, const GpuProfile& gpu) {
  const double at_peak =
      std::max(flops / (gpu.half_tflops * 1e12), traffic_bytes / (gpu.memory_gb_per_second * 1e9));
  return {flops, kLaunchSeconds + at_peak / kTunedShare};
}

OpTime roofline(const OpCall& call, const Footprint& footprint, const GpuProfile& gpu) {
  if (call.op.starts_with("aten::empty")) return {};
  double results = 0;
  double operands = 0;
  double crossing = 0;
  const auto bytes = [](const TensorSpec& t) {
    return static_cast<double>(std::min(t.bytes(), t.storage_bytes()));
  };
  for (const Value& value : footprint.results) {
    for_each_tensor(value, [&](const TensorSpec& t) {
      results += t.on_device() && t.argument < 0 ? bytes(t) : 0;
    });
  }
  const TensorSpec* first = nullptr;
  bool strided = false;
  for (const Value& value : call.arguments) {
    for_each_tensor(value, [&](const TensorSpec& t) {
      if (!t.defined()) return;
      if (first == nullptr) first = &t;
      (t.on_device() ? operands : crossing) += bytes(t);
      strided = strided || (t.on_device() && t.rank() > 0 &&
                            (!t.is_dense() || t.dtype != first->dtype || t.sizes != first->sizes));
    });
  }
  const std::string_view name = std::string_view(call.op).substr(0, call.op.find('.'));
  const bool gathers = name == "aten::index_select" || name == "aten::gather" ||
                       name == "aten::index" || name == "aten::nll_loss_forward";
  const bool overwrites = name == "aten::copy_" || name == "aten::fill_" || name == "aten::zero_";
  // In place, the first operand is written too; a fused optimizer writes most of them.
  double rewritten = 0;
  if (name.ends_with('_') && !overwrites && first != nullptr) {
    for_each_tensor(call.arguments[0],
                    [&](const TensorSpec& t) { rewritten += t.defined() ? bytes(t) : 0; });
    if (has(call, "_fused")) rewritten = 0.7 * operands;
  }
  // A norm reads its operands once for their statistics, and once more for its result.
  const double passes =
      has(call, "batch_norm") || has(call, "layer_norm") || has(call, "group_norm") ? 2 : 1;
  const double traffic = results + passes * (gathers ? results : operands) + rewritten;

  Arithmetic work;
  try {
    work = arithmetic(call, footprint);
  } catch (const std::out_of_range&) {
    work = {};  // an unrelated op whose name happens to match
  } catch (const Error&) {
    work = {};
  }
  if (!std::isfinite(work.flops)) work = {};
  const DType dtype = first != nullptr ? first->dtype : DType::kF32;
  const bool tensor_cores = gpu.major >= 8 && call.flags.tf32 && !has(call, "attention");
  const double speed = item_bytes(dtype) <= 2 ? 1 : tensor_cores ? 0.5 : 0.067;
  const double memory_rate =
      gpu.memory_gb_per_second * 1e9 * share_of_bandwidth(call, strided && work.flops == 0);
  return {work.flops,
          kLaunchSeconds +
              std::max({work.flops / (gpu.half_tflops * 1e12 * speed * work.efficiency),
                        traffic / memory_rate, crossing / (gpu.to_device_gb_per_second * 0.4e9)})};
}

}  // namespace memplan
