// Measures an op's footprint and time on a real device.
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

// Runs one op for real, on operands that it makes itself, and records what it allocates.
// `workspaces` has the sizes by which it recognises cuBLAS's persistent blocks. Throws whatever the
// op throws, and Error if memory ran short. Call it in a process of its own: it changes the
// process's memory statistics and random state, and a bad call can leave the CUDA context unusable.
Measurement measure(const OpCall& call, c10::Device device, const BlasWorkspaces& workspaces);

}  // namespace memplan
