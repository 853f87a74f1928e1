#pragma once

#include "planner/single_gpu/activations.h"
#include "planner/single_gpu/model_state.h"

namespace memplan::planner {

struct Solution {
  std::vector<std::pair<std::string, SectionOption>> sections;
  std::optional<StateMode> mode;    // none: the model's state is left as it is
  std::vector<ChunkOption> chunks;  // as in Search::packing()
  Bytes peak = 0;                   // of live bytes
  Bytes host_bytes = 0;
  double seconds = 0;
  double seconds_with_state_alone = 0;  // were every activation kept
  bool waits_for_host = false;          // a pass is no faster than Python can launch its kernels
};

// Prices every option once, and then answers for any budget. The arguments must outlive it.
class Search {
 public:
  // With `exact`, nothing is chosen that changes rounding.
  Search(const Trace& trace, const Survey& survey, const GpuProfile& gpu, bool exact);

  [[nodiscard]] std::optional<Solution> fastest(Bytes budget, Bytes host_budget,
                                                int effort = 3000) const;
  [[nodiscard]] Solution leanest(Bytes host_budget) const;
  [[nodiscard]] const Packing& packing() const { return packing_; }
  [[nodiscard]] const Habits& habits() const { return habits_; }
  // With everything kept and left as it is.
  [[nodiscard]] Solution untouched() const;

 private:
  struct Variant {
    std::optional<StateMode> mode;
    std::vector<std::vector<ChunkOption>> chunks;
    Choices choices;  // the sections, then the chunks; the last resource is the host's memory
  };

  // One that keeps every activation, and one that may choose.
  void add_variants(std::optional<StateMode> mode);
  [[nodiscard]] Solution describe(const Variant& variant, const Picks& picks) const;

  Timeline timeline_;
  Step step_;
  Habits habits_;
  Packing packing_;
  std::vector<SectionOptions> sections_;
  std::vector<Variant> variants_;
};

}  // namespace memplan::planner
