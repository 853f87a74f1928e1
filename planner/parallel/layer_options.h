// The ways in which one layer of a stage can hold less for the backward pass.
#pragma once

#include <span>
#include <vector>

#include "planner/section_choices.h"

namespace memplan::planner {

// What a measure does for one micro-batch. Those of several layers add up.
struct Relief {
  double saving = 0;      // bytes that no longer wait on the GPU
  double host = 0;        // of those, the ones that wait on the host
  double in_transit = 0;  // and of those, the ones that are copied while the next layer runs
  double seconds = 0;
  double deferred = 0;  // of the saving, what is not back yet when the layer holds the most

  friend Relief operator+(const Relief& a, const Relief& b) {
    return {a.saving + b.saving, a.host + b.host, a.in_transit + b.in_transit,
            a.seconds + b.seconds, a.deferred + b.deferred};
  }
  friend Relief operator-(const Relief& a, const Relief& b) {
    return {a.saving - b.saving, a.host - b.host, a.in_transit - b.in_transit,
            a.seconds - b.seconds, a.deferred - b.deferred};
  }
};

struct LayerOption {
  Relief relief;
  // Under one of torch's checkpoints the layer's collectives run again, which `relief` leaves out.
  bool is_checkpoint = false;
  bool is_whole = false;  // a checkpoint that keeps only the layer's input
};

// Prices of memory, in seconds for a byte. They rise from below what any measure costs to a last
// one at which only the saving counts.
std::span<const double> prices_of_memory();

// One layer as a rank runs it.
class LayerGraph {
 public:
  // `idle` is how long the host waits for the GPU, and so has for the executor.
  LayerGraph(SectionRun run, RunPrices prices, PassSeconds idle);

  [[nodiscard]] Relief relief_of(const SectionChoice& choice, const GpuProfile& gpu) const;
  // Those of the section's choices that are the best at some price of memory.
  [[nodiscard]] std::vector<SectionChoice> best_choices(const GpuProfile& gpu) const;

 private:
  SectionRun run_;
  RunPrices prices_;
  PassSeconds idle_;
};

}  // namespace memplan::planner
