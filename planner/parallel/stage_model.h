// Predicts the memory and time of one rank of a pipeline stage, which holds consecutive layers of a
// model. Sizes are in bytes.
#pragma once

#include <optional>
#include <vector>

#include "planner/parallel/cluster.h"
#include "planner/parallel/ladder.h"

namespace memplan::planner {

// The cost of one part of a model, such as a layer, for one micro-batch on one rank. It is already
// divided by tensor and context parallelism, but not yet by sharding or over the ranks of `ep`.
struct Part {
  double weights = 0;
  double gradients = 0;
  double saved = 0;
  // The most that it holds beyond what it saves: without its weights' gradients, and with them.
  double temporary = 0;
  double with_gradients = 0;
  double forward_seconds = 0;
  double backward_seconds = 0;
  // How many times the tensor-parallel ranks all-reduce a hidden state.
  double forward_reductions = 0;
  double backward_reductions = 0;
  // The experts' share of the weights and the gradients.
  double expert_weights = 0;
  double expert_gradients = 0;
  // The tokens that go to experts, with a copy for each one that is chosen.
  double routed = 0;
  // The keys and values of the whole rows, which the ranks of `cp` gather.
  double keys_and_values = 0;
  std::size_t kind = 0;  // of a layer: its index into Variant::options
};

// A model under one way to split its layers, one size of micro-batch and one way to compute the
// loss.
struct Variant {
  std::int64_t rows = 1;
  double hidden = 0;   // the size of the hidden state that passes from layer to layer
  double reduced = 0;  // and of the one that the tensor-parallel ranks reduce
  Part embedding;
  std::vector<Part> layers;
  Part head;        // all the rest: the last norm, the output layer and the loss
  double tied = 0;  // weights that both the embedding and the head count
  std::vector<std::vector<LayerOption>> options{{}};  // for each kind of layer
};

// The optimizer's memory and time, for each byte of gradient.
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
  // As in ZeRO: at 2 the gathered weights stay for the whole step, and at 1 the gradients do too.
  std::int64_t zero = 3;
  std::int64_t interleave = 1;  // the chunks of each stage
};

// A stage's layers and the measures that it takes, with the memory and time that follow from them.
struct StageChoice {
  std::int64_t first = 0;  // its layers are [first, end)
  std::int64_t end = 0;
  std::int64_t level = 0;   // on the model's ladder
  double peak = 0;          // reserved, with expandable segments
  double host = 0;          // bytes offloaded to the host
  double seconds = 0;       // for each micro-batch
  double run_seconds = 0;   // once in each run of the pipeline
  double step_seconds = 0;  // once in each step
};

// Whether the layout runs under FSDP. Sharding and offloading need it, and plain replicas use it
// too. Replicas of a pipeline do without it, since they need only one all-reduce in a step.
bool uses_fsdp(Degrees degrees, bool offloads_state);

class StageModel {
 public:
  // `layers` are the variant's, in an order in which each stage's are neighbours. `chunks`
  // is as in a Layout. The other arguments must outlive the model.
  StageModel(const Variant& variant, const std::vector<Part>& layers,
             const OptimizerCost& optimizer, const Cluster& cluster, Degrees degrees,
             std::vector<std::int64_t> chunks = {});

  // Call this before price().
  void set_schedule(Schedule schedule);
  [[nodiscard]] const Ladder& ladder() const { return ladder_; }
  // Fills in the choice's memory and time from its first three fields.
  [[nodiscard]] StageChoice price(std::int64_t stage, const StageChoice& choice) const {
    return price(stage, choice, ladder_.relief_at(choice.first, choice.end, choice.level));
  }
  // With these measures in place of its level's.
  [[nodiscard]] StageChoice price(std::int64_t stage, StageChoice choice,
                                  const StageRelief& relief) const;

 private:
  struct Holding;
  struct Activations;
  // In micro-batches' worth of all the stage's layers.
  struct InFlight {
    double ever = 0;
    double at_loss = 0;  // when a backward pass of the stage's last chunk starts
  };

  [[nodiscard]] Part sum(std::int64_t first, std::int64_t end) const;
  [[nodiscard]] double in_flight(std::int64_t stage) const;
  [[nodiscard]] InFlight most_in_flight(std::int64_t stage) const;
  [[nodiscard]] Activations activations(std::int64_t stage, const Holding& held) const;
  [[nodiscard]] double passes_with_whole_gradients(std::int64_t stage, const Activations& live,
                                                   const Holding& held, double gradients) const;
  [[nodiscard]] double passes_under_fsdp(const Activations& live, const Holding& held) const;
  [[nodiscard]] double fsdp_streams(const Holding& held) const;
  [[nodiscard]] double peak(std::int64_t stage, const Holding& held) const;
  [[nodiscard]] double sharded(double all, double experts) const;
  [[nodiscard]] double layer_traffic(const Part& layers, double count, bool is_backward) const;
  [[nodiscard]] Ladder make_ladder(const std::vector<Part>& layers) const;
  [[nodiscard]] double measure_seconds(std::int64_t stage, const StageRelief& relief) const;
  void time(std::int64_t stage, StageChoice& choice, const Holding& held) const;

  const Variant& variant_;
  const OptimizerCost& optimizer_;
  const Cluster& cluster_;
  Degrees degrees_;
  std::vector<std::int64_t> chunks_;
  Schedule schedule_;
  std::vector<InFlight> most_in_flight_;  // of each stage
  Ladder ladder_;
  std::vector<Part> before_;  // the sum of the layers before each
  Part largest_;              // each field's maximum over the layers
};

}  // namespace memplan::planner
