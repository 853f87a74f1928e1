// The search for a layout: the fastest way to spread a model over GPUs, under given degrees of
// parallelism.
#pragma once

#include <optional>
#include <vector>

#include "planner/parallel/stage_model.h"

namespace memplan::planner {

struct Workload {
  std::vector<Variant> variants;
  OptimizerCost optimizer;
  Cluster cluster;
  std::int64_t batch = 1;  // rows in a step, over all ranks
  // Allow only what other frameworks can do: recompute all the layers of a stage or none, and
  // offload no activations.
  bool is_portable = false;
};

struct Layout {
  std::size_t variant = 0;  // an index into Workload::variants
  Schedule schedule;
  std::vector<StageChoice> stages;
  double peak = 0;     // of the worst rank
  double seconds = 0;  // for a step
};

// Chooses the variant, the schedule, the stages' boundaries and what each stage recomputes and
// offloads. If no layout keeps every rank within `limit` bytes, the result is the leanest one, and
// its peak is above the limit. The result is empty if no variant suits the degrees: for example, if
// the batch does not divide among the ranks.
std::optional<Layout> best_layout(const Workload& workload, Degrees degrees, double limit);

}  // namespace memplan::planner
