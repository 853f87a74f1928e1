// An op's footprint: the allocations and frees that one call makes, and its results.
#pragma once

#include <cstdint>
#include <vector>

#include "ops/op_call.h"

namespace memplan {

enum class StepKind : std::uint8_t {
  kAllocate,
  kFree,
  // The kernel calls cuBLAS or cuBLASLt. Whether that allocates a workspace depends on the thread,
  // the stream and the release of torch.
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

// What one call of an op does to the allocator, in order, and what it returns. If a block is not
// freed and holds no result, the library keeps it for good.
struct Footprint {
  std::vector<Step> steps;
  Value::List results;

  bool operator==(const Footprint&) const = default;
};

enum class Provenance : std::uint8_t { kMeasured, kRuled, kEstimated };

}  // namespace memplan
