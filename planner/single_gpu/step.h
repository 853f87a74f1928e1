// The one training step of a surveyed run that the search makes its plan for.
#pragma once

#include "core/survey.h"
#include "ops/gpu_profile.h"
#include "planner/timeline.h"

namespace memplan::planner {

struct Step {
  const Timeline& timeline;
  const Survey& survey;
  const GpuProfile& gpu;
  // Its events are [begin, end), and those of the optimizer's update are [update_begin, end).
  std::int64_t begin = 0;
  std::int64_t end = 0;
  std::int64_t update_begin = 0;

  [[nodiscard]] bool contains(std::int64_t event) const { return begin <= event && event < end; }
  // Scales a time on the reference host to this GPU's host.
  [[nodiscard]] double on_host(double seconds) const { return seconds * host_slowness(gpu); }
};

// The step that would hold the most memory if it kept every saved tensor. Throws Unsupported if the
// trace has no whole step.
Step heaviest_step(const Timeline& timeline, const Survey& survey, const GpuProfile& gpu);

// The life of each of the trace's allocations.
std::vector<Hold> all_holds(const Timeline& timeline);

}  // namespace memplan::planner
