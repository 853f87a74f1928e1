// Estimates how long a kernel runs on the GPU, where it was not measured.
#pragma once

#include "ops/footprint_model.h"
#include "ops/gpu_profile.h"

namespace memplan {

struct OpTime {
  double flops = 0;  // of matrix products, convolutions, attention and RNNs
  double seconds = 0;
};

// From the op's arithmetic, its memory traffic, and how well its kind of kernel uses the GPU.
OpTime time_of(const OpCall& call, OpKind kind, const Footprint& footprint, const GpuProfile& gpu);

// For a kernel outside ATen, of which only its arithmetic and its traffic are known: the longer of
// the two times. It is taken to run on 16-bit tensor cores, as well tuned as the libraries' are.
OpTime roofline(double flops, double traffic_bytes, const GpuProfile& gpu);

}  // namespace memplan
