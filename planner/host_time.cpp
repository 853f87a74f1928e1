// The times here were fitted to the steps of bench/planned_jobs.py. Each includes the views and the
// Python that usually come with such an op.
#include "planner/host_time.h"

#include <string_view>

namespace memplan::planner {
namespace {

// Launching an ordinary op, in the forward pass and in the backward pass.
constexpr double kForwardOpSeconds = 12e-6;
constexpr double kBackwardOpSeconds = 22e-6;
// An op that only allocates, as a cast does before its copy.
constexpr double kAllocationSeconds = 6e-6;
// Added where the script's own checkpointing runs it again.
constexpr double kCheckpointedOpSeconds = 38e-6;
// Added for the first op of a module's call.
constexpr double kModuleCallSeconds = 1.2e-6;
// Added for the first op of a backward pass, or of an optimizer's step.
constexpr double kStartSeconds = 1200e-6;
// Added for an op that goes through cuBLAS, and for those that go through cuDNN.
constexpr double kProductSeconds = 32e-6;
constexpr double kConvolutionSeconds = 23e-6;
constexpr double kAttentionSeconds = 78e-6;
constexpr double kNormSeconds = 35e-6;
// Added for the products of many experts at once, which the host sets up for each call.
constexpr double kGroupedProductSeconds = 280e-6;
// Added for a kernel that Python launches, as Triton's and bitsandbytes' are.
constexpr double kTritonSeconds = 230e-6;
constexpr double kPythonKernelSeconds = 13e-6;
// Entering a compiled function, and launching each kernel inside it.
constexpr double kCompiledCallSeconds = 280e-6;
constexpr double kCompiledKernelSeconds = 13e-6;
// An optimizer's op on lists of tensors costs a fixed part and a part for each tensor.
constexpr double kListOpSeconds = 170e-6;
constexpr double kListOperandSeconds = 0.98e-6;

bool has_start(Phase phase) { return phase == Phase::kBackward || phase == Phase::kOptimizer; }

bool is_compiled(std::string_view op) { return op.starts_with("inductor::"); }

double library_seconds(std::string_view op, bool has_flops) {
  if (op.starts_with("triton::")) return kTritonSeconds;
  if (!op.starts_with("aten::")) return kPythonKernelSeconds;
  const auto has = [&](std::string_view word) { return op.find(word) != std::string_view::npos; };
  if (has("attention")) return kAttentionSeconds;
  if (has("grouped_mm")) return kGroupedProductSeconds;
  if (has("conv")) return kConvolutionSeconds;
  if (has("_norm")) return kNormSeconds;
  return has_flops ? kProductSeconds : 0;
}

}  // namespace

std::vector<double> host_seconds_of(const Trace& trace) {
  std::vector<double> seconds(trace.ops.size());
  Site previous;
  for (std::size_t i = 0; i < seconds.size(); ++i) {
    const Op& op = trace.ops[i];
    if (op.nanoseconds == 0) {
      seconds[i] = kAllocationSeconds;
      continue;
    }
    const Site& site = trace.sites[op.site];
    const std::string_view name = trace.texts[site.op];
    const std::string_view before = trace.texts[previous.op];
    const bool is_backward = site.phase == Phase::kBackward;
    if (is_compiled(name)) {
      // Compiled code gives each library call its result, through the op's `out` overload.
      const bool goes_on = is_compiled(before) || before.ends_with(".out");
      seconds[i] = kCompiledKernelSeconds + (goes_on ? 0 : kCompiledCallSeconds);
    } else if (name.starts_with("aten::_foreach_") || name.starts_with("aten::_fused_")) {
      seconds[i] =
          kListOpSeconds + kListOperandSeconds * static_cast<double>(operands_of(trace, i).size());
    } else {
      seconds[i] = (is_backward ? kBackwardOpSeconds : kForwardOpSeconds) +
                   library_seconds(name, op.flops > 0);
    }
    if (site.phase == Phase::kRecompute) seconds[i] += kCheckpointedOpSeconds;
    if (has_start(site.phase) && site.phase != previous.phase &&
        previous.phase != Phase::kRecompute)
      seconds[i] += kStartSeconds;
    if (!is_backward && site.module != previous.module) seconds[i] += kModuleCallSeconds;
    previous = site;
  }
  return seconds;
}

}  // namespace memplan::planner
