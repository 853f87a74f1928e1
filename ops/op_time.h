// Estimates how long a kernel runs on the GPU, where it was not measured.
#pragma once

#include "ops/footprint.h"
#include "ops/gpu_profile.h"

namespace memplan {

struct OpTime {
  double flops = 0;  // of matrix products, convolutions, attention and RNNs
  double seconds = 0;
};

// A roofline: the longer of the times for the arithmetic and for the memory traffic. Each runs at
// the share of the GPU profile's rate that such kernels reach in training.
OpTime roofline(const OpCall& call, const Footprint& footprint, const GpuProfile& gpu);

// The same for a kernel outside ATen, of which only its arithmetic and its traffic are known. It is
// taken to run on 16-bit tensor cores, as well tuned as the libraries' products are.
OpTime roofline(double flops, double traffic_bytes, const GpuProfile& gpu);

}  // namespace memplan
