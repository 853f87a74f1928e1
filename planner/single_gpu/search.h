// The search for a single-GPU plan: which activations to recompute or offload, and where each chunk
// of the model lives, so that a step fits a budget and is as fast as it can be.
#pragma once

#include "planner/single_gpu/rehearsal.h"

namespace memplan::planner {

struct Solution {
  std::vector<std::pair<std::string, SectionOption>> sections;
  std::optional<StateMode> mode;     // empty if the model's state is left as it is
  const Packing* packing = nullptr;  // one of the search's
  std::vector<ChunkOption> chunks;   // one for each of its chunks
  Bytes peak = 0;                    // of live bytes
  Bytes host_bytes = 0;
  double seconds = 0;
  // The step's time with the same options for the chunks, but with every activation kept.
  double seconds_with_state_alone = 0;
  // The GPU spends a good part of the step waiting for Python to launch kernels.
  bool waits_for_host = false;
  // It would on a busy host.
  bool may_wait_for_host = false;
};

// Prices every option once, and then answers for any budget. The arguments must outlive it.
class Search {
 public:
  // With `exact`, nothing is chosen that changes rounding.
  Search(const Trace& trace, const Survey& survey, const GpuProfile& gpu, bool exact);
  // Its step refers to its own timeline, so a copy would point into the original.
  Search(const Search&) = delete;
  Search& operator=(const Search&) = delete;

  // Empty if nothing is found that fits. `effort` is the annealing's moves for each group.
  [[nodiscard]] std::optional<Solution> fastest(Bytes budget, Bytes host_budget,
                                                int effort = kDefaultMovesPerGroup) const;
  // The solution with the lowest peak that it finds within the budget on the host, however slow.
  [[nodiscard]] Solution leanest(Bytes host_budget) const;
  [[nodiscard]] const Habits& habits() const { return habits_; }
  // The script as it is: every activation kept, and the model's state left alone.
  [[nodiscard]] Solution untouched() const;

 private:
  // One problem for the annealing. Each mode has its own, since a mode changes all the chunks.
  struct Variant {
    std::optional<StateMode> mode;
    const Packing* packing;
    std::vector<std::vector<ChunkOption>> chunks;
    // Its groups are the sections and then the chunks. Its capacities are the GPU's memory in each
    // interval of the step, and then the host's memory.
    Choices choices;
    Rehearsal rehearsal;
  };

  // Adds two variants of the mode. One keeps every activation, and so does not pay for following
  // the forward pass. The other may recompute and offload.
  void add_variants(std::optional<StateMode> mode, const Packing& packing);
  [[nodiscard]] Timing time_of(const Variant& variant, const Picks& picks) const;
  [[nodiscard]] Solution describe(const Variant& variant, const Picks& picks) const;

  Timeline timeline_;
  Step step_;
  Habits habits_;
  Packing fine_packing_;
  Packing coarse_packing_;  // only for modes that keep all weights on the GPU
  std::vector<SectionOptions> sections_;
  std::vector<Variant> variants_;
};

}  // namespace memplan::planner
