#include "planner/host_time.h"

namespace memplan::planner {
namespace {

// Launching an ordinary op that runs a kernel.
constexpr double kOpLaunchSeconds = 20e-6;
// Launching an op that the script's own checkpointing runs again.
constexpr double kCheckpointedOpSeconds = 60e-6;
// Added for an op with FLOPs, which goes through a library such as cuBLAS or cuDNN.
constexpr double kLibraryCallSeconds = 85e-6;
// An optimizer's op takes lists of tensors, so it costs a fixed part and a part for each tensor.
constexpr double kOptimizerOpSeconds = 100e-6;
constexpr double kOptimizerOperandSeconds = 2.5e-6;

}  // namespace

double host_seconds_of(const Trace& trace, std::size_t index) {
  const Op& op = trace.ops[index];
  const double library = op.flops > 0 ? kLibraryCallSeconds : 0;
  switch (trace.sites[op.site].phase) {
    case Phase::kOptimizer:
      return kOptimizerOpSeconds +
             kOptimizerOperandSeconds * static_cast<double>(operands_of(trace, index).size());
    case Phase::kRecompute:
      return library + kCheckpointedOpSeconds;
    default:
      return op.nanoseconds == 0 ? 0 : library + kOpLaunchSeconds;
  }
}

}  // namespace memplan::planner
