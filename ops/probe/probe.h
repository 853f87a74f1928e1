#pragma once

#include <c10/core/Device.h>

#include "ops/footprint.h"
#include "ops/target.h"

namespace memplan {

struct Measurement {
  Footprint first;   // of the signature's first call in this process
  Footprint steady;  // of every later one
  double seconds = 0;
};

// Runs one op for real, on operands of its own, and records what it allocates. `workspaces` tells
// cuBLAS's persistent blocks from the op's. Throws whatever the op throws, and Error if memory ran
// short. It moves the process's memory statistics and random state, and a bad call can poison
// its CUDA context: call it in a process of its own.
Measurement measure(const OpCall& call, c10::Device device, const BlasWorkspaces& workspaces);

}  // namespace memplan
