// The options for the tensors that a forward pass saves, placed on a step's timeline. They are
// chosen for each section, which is a stretch of the forward pass that starts at one of the model's
// repeated layers, or at a module beside them.
#pragma once

#include <map>
#include <optional>

#include "planner/section_choices.h"
#include "planner/single_gpu/costs.h"
#include "planner/single_gpu/packing.h"

namespace memplan::planner {

// Ops that run again, one after the other.
struct Rerun {
  std::optional<std::size_t> chunk;  // whose weights the first of them uses
  Stretch kernels;
};

// What an option adds to one run of its section.
struct RunWork {
  Bytes offloaded_bytes = 0;
  PassSeconds host;  // that the executor takes, besides the reruns
  std::vector<Rerun> reruns;
};

// What to do in every run of one section.
struct SectionOption : SectionChoice {
  Bytes recomputed_bytes = 0;  // what recomputing saves, against keeping everything
  Bytes offloaded_bytes = 0;
  double recompute_seconds = 0;
  double stall_seconds = 0;  // for which the GPU waits for copies
  Cost cost{};
  std::vector<RunWork> runs{};
};

struct SectionOptions {
  std::string name;
  std::vector<SectionOption> options;  // the first keeps everything
};

// The options of each section that runs in the step.
std::vector<SectionOptions> activation_options(const Step& step, const Packing& packing = {});
// The same with one option for each: its choice here, or else to keep everything.
std::vector<SectionOptions> priced_choices(const Step& step, const Packing& packing,
                                           const std::map<std::string, SectionChoice>& choices);

}  // namespace memplan::planner
