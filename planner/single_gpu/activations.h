// The options for the tensors that a forward pass saves for the backward pass: keep them, recompute
// them, or offload them to the host. They are chosen for each section, which is a stretch of the
// forward pass that starts at one of the model's repeated layers, or at a module beside them.
#pragma once

#include <set>

#include "planner/single_gpu/costs.h"
#include "planner/single_gpu/step.h"

namespace memplan::planner {

// What to do in every run of one section. Whatever is not named is kept.
struct SectionOption {
  std::set<std::string> recompute;  // keys of ops
  std::set<std::string> offload;    // keys of values
  Bytes recomputed_bytes = 0;       // what recomputing saves, against keeping everything
  Bytes offloaded_bytes = 0;
  double recompute_seconds = 0;
  double stall_seconds = 0;  // for which the GPU waits for copies
  Cost cost;
};

struct SectionOptions {
  std::string name;
  std::vector<SectionOption> options;  // the first keeps everything
};

// The options of each section that runs in the step. Minimum cuts of the section's graph, at many
// prices of memory, give the sets of ops that are worth recomputing: from cheap pointwise chains to
// the whole section. Each set is paired with several sets of values to offload.
std::vector<SectionOptions> activation_options(const Step& step);

}  // namespace memplan::planner
