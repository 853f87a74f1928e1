// The scratch memory of PyTorch's generic CUDA reduction, on which many ops' kernels are built.
#pragma once

#include "ops/sketch.h"

namespace memplan::rules {

// How a kernel built on PyTorch's generic CUDA reduction keeps its running value.
struct Accumulation {
  Bytes bytes = 4;
  std::int64_t vector_width = 4;  // elements loaded at once along a contiguous reduced dimension
  // Whether the output can hold the running value. If not, an input over 2 GiB, which is reduced in
  // parts, needs a buffer to carry that value between them.
  bool fits_in_output = true;
};

// Acts out the scratch of reducing `input` over `dims`; all of them if empty.
void reduce_kernel(Sketch& s, const TensorSpec& input, const Dims& dims, Accumulation accumulation);

// Welford's algorithm, which keeps a running mean and variance.
inline constexpr Accumulation kWelford{16, 2, false};

// The scratch of input.sum(dims), in its own dtype.
void sum_kernel(Sketch& s, const TensorSpec& input, const Dims& dims);

}  // namespace memplan::rules
