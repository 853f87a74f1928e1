#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/trace.h"

// What each op and module of a training step costs, for planners other than ours.
namespace memplan::planner {

struct Estimate {
  Bytes parameter_bytes = 0;  // of the parameters and buffers that it uses, each counted once
  Bytes saved_bytes = 0;      // that it makes, and that are held for the backward pass
  Bytes temporary_bytes =
      0;  // the most at once of what else it makes, gradients of parameters aside
  Bytes workspace_bytes = 0;  // the most at once inside its kernels
  std::int64_t flops = 0;
  std::int64_t kernels = 0;
  double seconds = 0;          // on the device, in all phases
  double forward_seconds = 0;  // of those
};

struct Estimates {
  std::vector<std::pair<SiteId, Estimate>> ops;  // in the order in which they ran
  // In order of first call. Each includes its descendants, and its part of the backward pass.
  std::vector<std::pair<std::string, Estimate>> modules;
  Estimate update;                                             // the optimizer's
  std::vector<std::pair<std::string, Bytes>> parameter_order;  // by first use, buffers too
};

// Of one step, counted from 1; by default the last whole one. Throws BadInput if there is none.
Estimates estimate(const Trace& trace, std::optional<std::size_t> step = {});

}  // namespace memplan::planner
