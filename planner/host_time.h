// The time that the host takes to launch an op. It sets the pace where kernels are short.
#pragma once

#include <vector>

#include "core/trace.h"
#include "ops/gpu_profile.h"

namespace memplan::planner {

// The planner's costs on the host were fitted on a reference host that took this long for an op.
inline constexpr double kReferenceMicrosecondsPerOp = 19.3;

// The factor by which to scale those costs for this GPU's host: 2 if it is half as fast.
inline double host_slowness(const GpuProfile& gpu) {
  return gpu.host_microseconds_per_op / kReferenceMicrosecondsPerOp;
}

// What Python, autograd, the dispatcher and the driver take for each of the trace's ops, on the
// reference host.
std::vector<double> host_seconds_of(const Trace& trace);

}  // namespace memplan::planner
