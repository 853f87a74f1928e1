// The search for a layout: the fastest way to spread a model over GPUs, under given degrees of
// parallelism.
#pragma once

#include <limits>
#include <optional>
#include <vector>

#include "planner/parallel/stage_model.h"

namespace memplan::planner {

struct Workload {
  std::vector<Variant> variants;  // all for the same tensor and context degrees
  OptimizerCost optimizer;
  Cluster cluster;
  std::int64_t batch = 1;  // rows in a step, over all ranks
  // Allow only what other frameworks can do: the top of the ladder for a whole stage, or nothing.
  bool is_portable = false;
  // The values of Schedule::zero and Schedule::interleave to choose among.
  std::vector<std::int64_t> zero_stages{3};
  std::vector<std::int64_t> interleaves{1};
};

struct Layout {
  std::size_t variant = 0;  // an index into Workload::variants
  Schedule schedule;
  std::vector<StageChoice> stages;
  std::vector<std::vector<std::optional<std::size_t>>> options;  // of each stage's layers
  std::vector<std::int64_t>
      chunks;          // if it is interleaved: the layers of each, in the model's order
  double peak = 0;     // of the worst rank
  double seconds = 0;  // for a step
};

// Chooses the variant, the schedule, the stages' boundaries and what each stage recomputes and
// offloads. If no layout keeps every rank within `limit` bytes, the result is the leanest one, and
// its peak is above the limit. The result is empty if no variant suits the degrees: for example, if
// the batch does not divide among the ranks. Layouts that cannot take less than `seconds_to_beat`
// are passed over, so with a finite value the result may be empty too.
std::optional<Layout> best_layout(const Workload& workload, Degrees degrees, double limit,
                                  double seconds_to_beat = std::numeric_limits<double>::infinity());

// The peak of each stage under the workload's first variant, if its layers take these measures.
std::vector<double> stage_peaks(const Workload& workload, Degrees degrees, Schedule schedule,
                                const std::vector<std::vector<Relief>>& stages);

}  // namespace memplan::planner
