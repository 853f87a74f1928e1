#pragma once

#include <set>

#include "planner/single_gpu/costs.h"

namespace memplan::planner {

// What to do in every run of one section. Whatever is not named is kept.
struct SectionOption {
  std::set<std::string> recompute;  // ops
  std::set<std::string> offload;    // values
  Bytes recomputed_bytes = 0;       // that keeping everything would have held
  Bytes offloaded_bytes = 0;
  double recompute_seconds = 0;
  double stall_seconds = 0;
  Cost cost;
};

struct SectionOptions {
  std::string name;
  std::vector<SectionOption> options;  // the first keeps everything
};

// Minimum cuts of each section's graph, at many prices of memory, give the sets of ops that are
// worth recomputing: from cheap pointwise chains to the whole block. Each comes with several
// offloads.
std::vector<SectionOptions> activation_options(const Step& step);

}  // namespace memplan::planner
