// What can be done with the tensors that a section saves for the backward pass, and what that
// costs: keep them, recompute them, or offload them to the host. The planner for one GPU and the
// one for many both choose from these.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "core/survey.h"
#include "ops/gpu_profile.h"
#include "planner/timeline.h"

namespace memplan::planner {

using Keys = std::set<std::string>;

// What the parts of one run of a section cost.
struct RunPrices {
  std::vector<Bytes> bytes;  // of holding each value: 0 if it lives until the backward pass anyway
  std::vector<double> seconds;  // of each op's kernels
  double cover_seconds = 0;     // how long the next run lasts, which hides copies to the host
};

// As the trace of the survey shows them. The cover is left at 0.
RunPrices prices_of(const SectionRun& run, const Timeline& timeline);

// What to do in a section. Whatever is not named is kept.
struct SectionChoice {
  Keys recompute;  // keys of ops
  Keys offload;    // keys of values
};

// The choices that are worth weighing, of which the first keeps everything. Minimum cuts of the
// section's graph, at many prices of memory, give the sets of ops to recompute: from cheap
// pointwise chains to the whole section. Each set is paired with several sets of values to offload.
std::vector<SectionChoice> choices_for(const SectionRun& run, const RunPrices& prices,
                                       const GpuProfile& gpu, bool may_offload);

// The events at which the backward pass first needs a value, and until which it is held for that.
struct Need {
  std::int64_t first = kUnlimited;
  std::int64_t until = -1;
  bool is_recomputed = false;
  bool is_offloaded = false;

  [[nodiscard]] bool arises() const { return first != kUnlimited; }
};

// Seconds in each of the two passes.
struct PassSeconds {
  double forward = 0;
  double backward = 0;
};

// The host's time to follow a run op by op, as the executor must once any section has a measure.
PassSeconds following_seconds(const SectionRun& run, const GpuProfile& gpu);

// What a choice comes to in one run.
struct ChoiceEffect {
  std::vector<Need> needs;     // of each value
  Bytes recomputed_bytes = 0;  // what recomputing saves, against keeping everything
  Bytes offloaded_bytes = 0;
  std::vector<std::size_t> replayed;  // the ops that run again, in their order
  double recompute_seconds = 0;
  PassSeconds stall;  // for which the GPU waits for copies
  PassSeconds host;   // that the executor takes
};

ChoiceEffect effect_of(const SectionChoice& choice, const SectionRun& run, const RunPrices& prices,
                       const GpuProfile& gpu);

}  // namespace memplan::planner
