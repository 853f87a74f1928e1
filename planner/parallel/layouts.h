#pragma once

#include <optional>
#include <vector>

#include "planner/parallel/stage_model.h"

// The fastest way to train a model under given degrees of parallelism.
namespace memplan::planner {

struct Workload {
  std::vector<Variant> variants;
  OptimizerCost optimizer;
  Cluster cluster;
  std::int64_t batch = 1;  // rows in a step, over all ranks
  // Other frameworks recompute every layer or none, and offload no activations.
  bool is_portable = false;
};

struct Layout {
  std::size_t variant = 0;
  Schedule schedule;
  std::vector<StageChoice> stages;
  double peak = 0;  // of the worst rank
  double seconds = 0;
};

// Chooses the variant, the schedule, the stages' boundaries and what each recomputes and offloads.
// If nothing keeps every rank within `limit`, the result is the leanest layout, and passes it.
// It is empty if the batch cannot be divided so.
std::optional<Layout> best_layout(const Workload& workload, Degrees degrees, double limit);

}  // namespace memplan::planner
