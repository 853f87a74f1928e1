// The shares and rates here were fitted to the kernels of bench/planned_jobs.py on an H200.
#include "ops/op_time.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "core/errors.h"

namespace memplan {
namespace {

// For a kernel to fill the GPU, to drain it, and for the next one to start.
constexpr double kLaunchSeconds = 3.5e-6;
// The share of the GPU's peak rate, of arithmetic or of memory, that a well-tuned kernel reaches.
constexpr double kTunedShare = 0.94;
// 16-bit products draw so much power that the GPU slows its clock during a long step.
constexpr double kSustainedShare = 0.9;
// Tensor cores run TF32 at this share of their 16-bit rate. Plain fp32 arithmetic runs at the next.
constexpr double kTf32Speed = 0.5;
constexpr double kFp32Speed = 0.061;
// The share of the link's rate that a copy from pageable memory reaches.
constexpr double kPageableShare = 0.4;

double count(const TensorSpec& tensor) { return static_cast<double>(tensor.numel()); }

double bytes_of(const TensorSpec& tensor) {
  return static_cast<double>(std::min(tensor.bytes(), tensor.storage_bytes()));
}

double padded(std::int64_t size, std::int64_t tile) {
  return static_cast<double>(round_up(size, tile));
}

// One call, with what all kinds of kernel need to know of it.
class Kernel {
 public:
  Kernel(const OpCall& op_call, const Footprint& footprint, const GpuProfile& profile)
      : call(op_call),
        gpu(profile),
        name(std::string_view(call.op).substr(0, call.op.find('.'))),
        results_(footprint.results) {
    for (const Value& value : results_) {
      for_each_tensor(value, [&](const TensorSpec& t) {
        made += t.on_device() && t.argument < 0 ? bytes_of(t) : 0;
      });
    }
    for (const Value& value : call.arguments) {
      for_each_tensor(value, [&](const TensorSpec& t) {
        if (t.defined()) (t.on_device() ? read : crossing) += bytes_of(t);
        if (t.on_device()) tensors.push_back(&t);
      });
    }
  }

  [[nodiscard]] bool has(std::string_view word) const {
    return name.find(word) != std::string_view::npos;
  }
  [[nodiscard]] const TensorSpec& operand(std::size_t index) const {
    return call.arguments.at(index).tensor();
  }
  [[nodiscard]] const TensorSpec& result() const { return results_.at(0).tensor(); }
  [[nodiscard]] bool is_backward() const { return has("backward"); }

  // The time to move these bytes at this share of the memory's rate.
  [[nodiscard]] double moving(double bytes, double share) const {
    return bytes / (gpu.memory_gb_per_second * 1e9 * share);
  }
  // The time for this arithmetic at this share of the 16-bit rate.
  [[nodiscard]] double computing(double flops, double share) const {
    return flops / (gpu.half_tflops * 1e12 * share);
  }
  [[nodiscard]] double speed_of(DType dtype) const {
    if (item_bytes(dtype) <= 2) return 1;
    return gpu.major >= 8 && call.flags.tf32 ? kTf32Speed : kFp32Speed;
  }

  const OpCall& call;
  const GpuProfile& gpu;
  std::string_view name;
  std::vector<const TensorSpec*> tensors;  // the operands on the device
  double read = 0;                         // their bytes
  double made = 0;                         // the bytes of new results
  double crossing = 0;                     // the bytes of operands on the host

 private:
  const Value::List& results_;
};

OpTime attention(const Kernel& kernel) {
  const bool backward = kernel.is_backward();
  const TensorSpec& query = kernel.operand(backward ? 1 : 0);
  const TensorSpec& key = kernel.operand(backward ? 2 : 1);
  // is_causal is the flag after dropout_p.
  const Value::List& arguments = kernel.call.arguments;
  const auto dropout = std::ranges::find_if(
      arguments, [](const Value& v) { return std::holds_alternative<double>(v.held); });
  const auto causal = std::find_if(dropout, arguments.end(), [](const Value& v) {
    return std::holds_alternative<bool>(v.held);
  });
  const double keys =
      static_cast<double>(key.size(-2)) * (causal != arguments.end() && causal->flag() ? 0.5 : 1);
  const double flops = (backward ? 10 : 4) * count(query) * keys;
  if (flops == 0) return {};
  if (!is_half(query.dtype)) return {flops, kernel.computing(flops, backward ? 0.029 : 0.024)};

  double share = kernel.has("cudnn") ? 0.82 : kernel.has("flash") ? 0.48 : 0.23;
  if (backward) share *= 0.82;
  // Each block of queries pays for about 450 keys before its pipeline is full.
  share *= keys / (keys + 450);
  const std::int64_t width = query.size(-1);
  share *= static_cast<double>(width) / padded(width, 64) * (width <= 64 ? 0.75 : 1);
  const std::size_t mask = !backward ? 3 : kernel.has("cudnn") ? 8 : 4;
  if (!kernel.has("flash") && kernel.operand(mask).defined()) share *= backward ? 0.77 : 0.64;
  if (dropout != arguments.end() && dropout->number() > 0) share *= backward ? 0.8 : 0.5;
  return {flops, kernel.computing(flops, share)};
}

OpTime convolution(const Kernel& kernel) {
  const bool backward = kernel.is_backward();
  const Value::List& arguments = kernel.call.arguments;
  const TensorSpec& input = kernel.operand(backward ? 1 : 0);
  const TensorSpec& weight = kernel.operand(backward ? 2 : 1);
  const bool transposed = backward ? arguments.at(7).flag() : kernel.has("transpose");
  const TensorSpec& output = backward ? kernel.operand(0) : kernel.result();
  const double passes =
      backward ? arguments.at(10).list().at(0).number() + arguments.at(10).list().at(1).number()
               : 1;
  if (weight.numel() == 0) return {};
  const double taps = count(weight) / static_cast<double>(weight.size(0));
  const double flops = 2 * passes * count(transposed ? input : output) * taps;
  const bool channels_last = input.suggests_channels_last();
  const std::int64_t channels = weight.size(1);
  // A depthwise convolution has no matrix product for tensor cores to run.
  if (channels == 1 && input.size(1) > 1) {
    const double share = channels_last ? 0.011 : backward ? 0.001 : 0.003;
    return {flops, kernel.computing(flops, share)};
  }
  // Tensor cores take channels last and 32 at a time. Other layouts are converted first.
  const bool converts = !channels_last && taps > static_cast<double>(channels);
  const double filled = static_cast<double>(channels) / padded(channels, 32);
  return {flops, kernel.computing(flops, 0.55 * filled * kernel.speed_of(weight.dtype)) +
                     kernel.moving((converts ? 3 : 1) * (kernel.read + kernel.made), 1) +
                     passes * (converts ? 4 : 1) * kLaunchSeconds};
}

OpTime recurrence(const Kernel& kernel) {
  double weights = 0;
  for_each_tensor(kernel.call.arguments.at(1), [&](const TensorSpec& t) { weights += count(t); });
  const TensorSpec& input = kernel.operand(0);
  const double flops =
      (kernel.is_backward() ? 4 : 2) * weights * count(input) / static_cast<double>(input.size(-1));
  return {flops, kernel.computing(flops, 0.2 * kernel.speed_of(input.dtype))};
}

// Whether each of its rows starts at a multiple of this many elements.
bool is_aligned(const TensorSpec& matrix, std::int64_t elements) {
  return std::ranges::all_of(matrix.strides, [&](auto s) { return s == 1 || s % elements == 0; });
}

OpTime matrix_product(const Kernel& kernel) {
  const bool adds = kernel.has("add");
  const TensorSpec& left = kernel.operand(adds ? 1 : 0);
  const TensorSpec& right = kernel.operand(adds ? 2 : 1);
  const std::int64_t columns = right.size(-1);
  const double flops = 2 * count(left) * static_cast<double>(columns);
  if (flops == 0) return {};
  double share = is_half(left.dtype) ? kSustainedShare : kTunedShare * kernel.speed_of(left.dtype);
  if (item_bytes(left.dtype) == 1) share *= 1.5;
  // The fast 16-bit kernels load 8 elements at a time. Others take pairs, or single ones.
  const auto loads = [&](std::int64_t elements) {
    return is_aligned(left, elements) && is_aligned(right, elements) && columns % elements == 0;
  };
  if (is_half(left.dtype) && !loads(8)) share = loads(2) ? 0.22 : 0.12;
  // A tile is computed whole, however few of its rows and columns the result has.
  for (const std::int64_t side : {left.size(-2), columns})
    share *= static_cast<double>(side) / padded(side, 64);
  const double traffic = kernel.read + (kernel.made > 0 || adds ? bytes_of(kernel.result()) : 0);
  return {flops, std::max(kernel.computing(flops, share), kernel.moving(traffic, 0.75))};
}

double batch_norm(const Kernel& kernel) {
  const TensorSpec& input = kernel.operand(0);
  const double traffic = kernel.moving(2 * kernel.read + kernel.made, 0.5);
  if (input.suggests_channels_last() || input.rank() < 3 || input.numel() == 0) return traffic;
  // One block goes over each channel, so a few large channels leave most of the GPU idle.
  const auto channels = static_cast<double>(input.size(1));
  const double at_once = std::min(channels, 2.5 * kernel.gpu.multiprocessors);
  const double elements_per_second = kernel.is_backward() ? 0.62e9 : 1.45e9;
  return count(input) / at_once / elements_per_second;
}

double softmax(const Kernel& kernel) {
  const TensorSpec& input = kernel.operand(0);
  const auto row = static_cast<double>(
      input.size(kernel.call.arguments.at(kernel.is_backward() ? 2 : 1).integer()));
  // A row that is too long for registers is read several times, by one block.
  const double traffic = kernel.read + kernel.made;
  return row <= 2048 ? kernel.moving(traffic, 0.85)
                     : std::max(kernel.moving(traffic, 0.5), row / 4e9);
}

// Whether all lie alike in memory, with no gaps, so that a kernel can take 16 bytes at a time.
bool lie_alike(const std::vector<const TensorSpec*>& tensors) {
  const TensorSpec* first = nullptr;
  return std::ranges::all_of(tensors, [&](const TensorSpec* tensor) {
    if (first == nullptr) first = tensor;
    return tensor->is_dense() && tensor->sizes == first->sizes &&
           (tensor->strides == first->strides ||
            (tensor->is_contiguous() && first->is_contiguous()));
  });
}

// A kernel that broadcasts, casts or follows strides works out each element's address by itself.
double one_by_one(const Kernel& kernel, double elements) {
  return elements / (2.5e9 * kernel.gpu.multiprocessors);
}

double elementwise(const Kernel& kernel) {
  const TensorSpec& result = kernel.result();
  const bool only_writes = kernel.has("copy_") || kernel.has("fill_") || kernel.has("zero_");
  const bool rewrites = kernel.name.ends_with('_') && (!only_writes || kernel.has("masked"));
  const double traffic = kernel.moving(kernel.read + kernel.made + rewrites * bytes_of(result), 1);
  const bool casts = std::ranges::any_of(kernel.tensors, [&](const TensorSpec* t) {
    return t->dtype != result.dtype && t->dtype != DType::kBool && result.dtype != DType::kBool;
  });
  const bool narrows = kernel.has("copy_") && is_half(result.dtype);
  if (lie_alike(kernel.tensors) && (!casts || narrows)) return traffic;
  return std::max(traffic, one_by_one(kernel, count(result)) * (casts && !only_writes ? 1.4 : 1));
}

double concatenation(const Kernel& kernel) {
  const bool is_plain = std::ranges::all_of(kernel.tensors, &TensorSpec::is_contiguous);
  return std::max(kernel.moving(kernel.read + kernel.made, 0.8),
                  is_plain ? 0 : 1.4 * one_by_one(kernel, count(kernel.result())));
}

// The time of a kernel that has no arithmetic to speak of.
double traffic_seconds(const Kernel& kernel, OpKind kind) {
  const auto is_among = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::any_of(names, [&](auto each) { return kernel.name.ends_with(each); });
  };
  const double all = kernel.read + kernel.made;
  if (kernel.has("_fused")) return kernel.moving(1.75 * kernel.read, 0.65);
  if (kernel.has("_foreach_")) {
    double rewritten = 0;
    for_each_tensor(kernel.call.arguments.at(0), [&](const auto& t) { rewritten += bytes_of(t); });
    return kernel.moving(all + (kernel.name.ends_with('_') ? rewritten : 0), 0.85);
  }
  if (kind.elementwise || is_among({"::copy_", "fill_", "::zero_"})) return elementwise(kernel);
  if (is_among({"::cat", "::roll"})) return concatenation(kernel);
  if (is_among({"::index_select", "::gather", "::index", "nll_loss_forward", "nll_loss_backward"}))
    return kernel.moving(2 * kernel.made, kTunedShare);
  // These touch only as much of their first operand as the others say.
  if (is_among({"::scatter_", "::scatter_add_", "::index_add_", "::_index_put_impl_"}))
    return kernel.moving(3 * (kernel.read - bytes_of(kernel.operand(0))), 0.5);
  if (kernel.has("batch_norm")) return batch_norm(kernel);
  if (kernel.has("softmax")) return softmax(kernel);
  if (kernel.has("layer_norm")) return kernel.moving(all, kernel.is_backward() ? 0.3 : 0.45);
  if (kernel.has("group_norm") || kernel.has("_pool")) return kernel.moving(all, 0.22);
  if (kernel.has("upsample")) {
    // A thread takes one pixel through all the planes in turn.
    const TensorSpec& input = kernel.operand(0);
    const bool loops = kernel.has("linear") && !kernel.is_backward() && input.is_contiguous();
    return std::max(kernel.moving(all, 0.2),
                    loops ? 0.4e-6 * static_cast<double>(input.size(0) * input.size(1)) : 0);
  }
  // A large reduction takes a second round to combine its blocks.
  if (is_among({"::sum", "::mean"}) && kernel.read > kMiB) return kernel.moving(all, 1) + 10e-6;
  return kernel.moving(all, lie_alike(kernel.tensors) ? kTunedShare : 0.65);
}

OpTime busy_time(const Kernel& kernel, OpKind kind) {
  if (kernel.has("_scaled_dot_product")) return attention(kernel);
  if (kernel.has("convolution") || kernel.has("conv_depthwise")) return convolution(kernel);
  if (kernel.has("_cudnn_rnn")) return recurrence(kernel);
  if (kernel.name.ends_with("mm") || kernel.name.ends_with("mm_")) return matrix_product(kernel);
  return {0, traffic_seconds(kernel, kind)};
}

}  // namespace

OpTime roofline(double flops, double traffic_bytes, const GpuProfile& gpu) {
  const double at_peak =
      std::max(flops / (gpu.half_tflops * 1e12), traffic_bytes / (gpu.memory_gb_per_second * 1e9));
  return {flops, kLaunchSeconds + at_peak / kTunedShare};
}

OpTime time_of(const OpCall& call, OpKind kind, const Footprint& footprint, const GpuProfile& gpu) {
  if (call.op.starts_with("aten::empty")) return {};
  const Kernel kernel(call, footprint, gpu);
  // An unrelated op whose name happens to match is left with its traffic.
  const OpTime by_traffic{0, kernel.moving(kernel.read + kernel.made, kTunedShare)};
  OpTime time;
  try {
    time = busy_time(kernel, kind);
  } catch (const std::out_of_range&) {
    time = by_traffic;
  } catch (const Error&) {
    time = by_traffic;
  }
  if (!std::isfinite(time.flops) || !std::isfinite(time.seconds)) time = by_traffic;
  const double copying = kernel.crossing / (gpu.to_device_gb_per_second * 1e9 * kPageableShare);
  return {time.flops, kLaunchSeconds + std::max(time.seconds, copying)};
}

}  // namespace memplan
