// The options for the tensors that a forward pass saves, placed on a step's timeline. They are
// chosen for each section, which is a stretch of the forward pass that starts at one of the model's
// repeated layers, or at a module beside them.
#pragma once

#include "planner/section_choices.h"
#include "planner/single_gpu/costs.h"
#include "planner/single_gpu/step.h"

namespace memplan::planner {

// What to do in every run of one section.
struct SectionOption : SectionChoice {
  Bytes recomputed_bytes = 0;  // what recomputing saves, against keeping everything
  Bytes offloaded_bytes = 0;
  double recompute_seconds = 0;
  double stall_seconds = 0;  // for which the GPU waits for copies
  Cost cost{};
};

struct SectionOptions {
  std::string name;
  std::vector<SectionOption> options;  // the first keeps everything
};

// The options of each section that runs in the step.
std::vector<SectionOptions> activation_options(const Step& step);

}  // namespace memplan::planner
