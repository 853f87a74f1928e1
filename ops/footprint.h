#pragma once

#include <cstdint>
#include <vector>

#include "ops/op_call.h"

namespace memplan {

enum class StepKind : std::uint8_t {
  kAllocate,
  kFree,
  // The kernel calls cuBLAS or cuBLASLt. What that allocates depends on thread, stream and torch.
  kBlas,
  kBlasLt,
  kEmptyCache,
};

struct Step {
  StepKind kind = StepKind::kAllocate;
  Bytes bytes = 0;
  Bytes upper_bytes = 0;
  int block = 0;          // for kFree. Blocks are numbered from 0 as they are allocated.
  bool optional = false;  // the kernel makes do without it when memory is short

  bool operator==(const Step&) const = default;
};

// What one call of an op does to the allocator, in order, and what it returns.
// A block that is neither freed nor a result's is kept by the library for good.
struct Footprint {
  std::vector<Step> steps;
  Value::List results;

  bool operator==(const Footprint&) const = default;
};

enum class Provenance : std::uint8_t { kMeasured, kRuled, kEstimated };

}  // namespace memplan
