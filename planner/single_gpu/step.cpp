#include "planner/single_gpu/step.h"

#include <algorithm>

#include "core/errors.h"
#include "planner/single_gpu/live_bytes.h"

namespace memplan::planner {

std::vector<Hold> all_holds(const Timeline& timeline) {
  std::vector<Hold> holds(timeline.trace().allocations.size());
  for (std::size_t id = 0; id < holds.size(); ++id)
    holds[id] = timeline.life_of(static_cast<std::int64_t>(id));
  return holds;
}

Step heaviest_step(const Timeline& timeline, const Survey& survey, const GpuProfile& gpu) {
  const std::vector<std::int64_t>& bounds = timeline.step_bounds();
  if (bounds.size() < 2)
    throw Unsupported("no training step was seen, so there is nothing to plan");
  std::vector<Hold> holds = all_holds(timeline);
  // The survey dropped its saved tensors, so count them as if they had been kept.
  for (const SectionRun& run : survey.runs) {
    for (const SurveyValue& value : run.values) {
      if (!value.saved || value.allocation < 0) continue;
      const Hold life = timeline.life_of(value.allocation);
      holds.push_back({life.end, value.unpacked_at, life.bytes});
    }
  }
  // Pass over the first step, which also builds the model and has no optimizer state yet.
  const std::vector<double> peaks = LiveBytes(bounds, holds).peaks();
  const auto index = static_cast<std::size_t>(
      std::max_element(peaks.begin() + (peaks.size() > 1 ? 1 : 0), peaks.end()) - peaks.begin());
  Step step{timeline, survey, gpu, bounds[index], bounds[index + 1], bounds[index + 1] - 1};
  const Trace& trace = timeline.trace();
  for (std::int64_t op = timeline.kernel_at(step.end); op-- > timeline.kernel_at(step.begin);) {
    const auto index_of_op = static_cast<std::size_t>(op);
    if (timeline.phase_of(index_of_op) != Phase::kOptimizer) break;
    step.update_begin = static_cast<std::int64_t>(trace.ops[index_of_op].event);
  }
  return step;
}

}  // namespace memplan::planner
