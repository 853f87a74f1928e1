#pragma once

#include <optional>
#include <vector>

#include "planner/parallel/cluster.h"

// The memory and time of one rank that holds a run of a model's layers. Sizes are bytes.
namespace memplan::planner {

// Of one rank and one micro-batch, after tensor parallelism and before sharding.
struct Part {
  double weights = 0;
  double gradients = 0;
  double saved = 0;
  double temporary = 0;
  double forward_seconds = 0;
  double backward_seconds = 0;
  // All-reduces of one hidden state among the tensor-parallel ranks.
  double forward_reductions = 0;
  double backward_reductions = 0;
  // If it keeps only the results of products and attention: what it sheds, and what that costs.
  double light_saving = 0;
  double light_seconds = 0;
};

// A model under one tensor degree, one size of micro-batch and one way to compute the loss.
struct Variant {
  std::int64_t tp = 1;
  std::int64_t rows = 1;
  double hidden = 0;  // what passes from layer to layer
  Part embedding;
  std::vector<Part> layers;
  Part head;        // all that is neither: the last norm, the output layer, the loss
  double tied = 0;  // weights that both the embedding and the head count
};

// For each byte of gradient.
struct OptimizerCost {
  double state = 0;
  double temporary = 0;
  double seconds = 0;
  double host_seconds = 0;  // on the CPU, with the whole of a node's cores
};

struct Schedule {
  std::int64_t micro_batches = 1;  // in one run of the pipeline
  std::int64_t accumulation = 1;   // such runs in a step
  bool offloads_state = false;
};

struct StageChoice {
  std::int64_t first = 0;  // layers
  std::int64_t end = 0;
  std::int64_t recomputed = 0;  // from the first on
  std::int64_t offloaded = 0;   // of those, the layers whose input waits on the host
  std::int64_t lightened = 0;   // the layers after the recomputed ones
  double peak = 0;              // reserved, with expandable segments
  double host = 0;
  double seconds = 0;       // for each micro-batch
  double run_seconds = 0;   // once in each run of the pipeline
  double step_seconds = 0;  // once in each step
};

// Replicas of a pipeline need only one all-reduce in a step, so they do without.
bool uses_fsdp(Degrees degrees, bool offloads_state);

class StageModel {
 public:
  // The arguments must outlive it.
  StageModel(const Variant& variant, const OptimizerCost& optimizer, const Cluster& cluster,
             Degrees degrees);

  void set_schedule(Schedule schedule) { schedule_ = schedule; }
  // Fills in the choice's memory and time from its first five fields.
  [[nodiscard]] StageChoice price(std::int64_t stage, StageChoice choice) const;

 private:
  struct Holding;

  [[nodiscard]] Part sum(std::int64_t first, std::int64_t end) const;
  [[nodiscard]] double peak(std::int64_t stage, const StageChoice& choice,
                            const Holding& held) const;
  void time(StageChoice& choice, const Holding& held) const;

  const Variant& variant_;
  const OptimizerCost& optimizer_;
  const Cluster& cluster_;
  Degrees degrees_;
  Schedule schedule_;
  std::vector<Part> before_;  // the sum of the layers before each
  Part largest_;              // field by field
};

}  // namespace memplan::planner
