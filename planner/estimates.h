// What each op and module of a training step costs in memory and time, for planners other than
// memplan's own.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/trace.h"

namespace memplan::planner {

// The cost of one op, one module or the optimizer's update.
struct Estimate {
  // The parameters and buffers that it uses, each counted once.
  Bytes parameter_bytes = 0;
  // The tensors that it makes and that are held for the backward pass.
  Bytes saved_bytes = 0;
  // The peak of the other tensors that it makes, apart from the gradients of parameters.
  Bytes temporary_bytes = 0;
  // The peak of the memory that its kernels use internally.
  Bytes workspace_bytes = 0;
  std::int64_t flops = 0;
  std::int64_t kernels = 0;
  double seconds = 0;          // on the device, in all phases
  double forward_seconds = 0;  // the part of `seconds` that is in the forward pass
};

struct Estimates {
  std::vector<std::pair<SiteId, Estimate>> ops;  // in the order in which they ran
  // In order of first call. Each includes its descendants, and its part of the backward pass.
  std::vector<std::pair<std::string, Estimate>> modules;
  Estimate update;                                             // the optimizer's
  std::vector<std::pair<std::string, Bytes>> parameter_order;  // by first use, buffers too
};

// The estimates for one step, counted from 1; by default the last whole one. Throws BadInput if
// there is no such step.
Estimates estimate(const Trace& trace, std::optional<std::size_t> step = {});

}  // namespace memplan::planner
