// Lets an adapter record a kernel that the dispatcher never sees.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "ops/footprint.h"

namespace memplan::tracer {

// One launch of a kernel that does not go through the dispatcher, such as a Triton kernel.
struct ForeignKernel {
  std::string name;
  std::vector<at::Tensor> reads;
  std::vector<at::Tensor> writes;
  std::vector<Bytes> workspace;  // blocks that it holds only while it runs
  double flops = 0;
  Provenance provenance = Provenance::kEstimated;
};

// Adds the launch to the trace as an op. The tensors that it writes lose their known values.
void record_kernel(const ForeignKernel& kernel);

}  // namespace memplan::tracer
