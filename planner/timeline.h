#pragma once

#include "core/survey.h"
#include "core/trace.h"
#include "ops/gpu_profile.h"

namespace memplan::planner {

// Memory that is held over the events from `begin` to before `end`.
struct Hold {
  std::int64_t begin = 0;
  std::int64_t end = 0;
  Bytes bytes = 0;
};

// The planner's costs on the host were fitted on one that took 19.3 microseconds for an op.
inline double host_slowness(const GpuProfile& gpu) { return gpu.host_microseconds_per_op / 19.3; }

// When each allocation lives, and when each kernel runs.
class Timeline {
 public:
  explicit Timeline(const Trace& trace, double slowness = 1);

  [[nodiscard]] Hold life_of(std::int64_t allocation) const {
    return lives_.at(static_cast<std::size_t>(allocation));
  }
  [[nodiscard]] double kernel_seconds(std::int64_t first, std::int64_t end) const;
  // Of the ops between two events: to run them, to launch them, and the longer of those.
  [[nodiscard]] double device_seconds(std::int64_t begin, std::int64_t end) const;
  [[nodiscard]] double host_seconds(std::int64_t begin, std::int64_t end) const;
  [[nodiscard]] double seconds_between(std::int64_t begin, std::int64_t end) const;
  [[nodiscard]] std::int64_t kernel_at(std::int64_t event) const;
  // The first event of each step, and the end of the last.
  [[nodiscard]] const std::vector<std::int64_t>& step_bounds() const { return step_bounds_; }
  // The mean over all steps but the first.
  [[nodiscard]] double seconds_per_step() const;
  [[nodiscard]] const Trace& trace() const { return trace_; }

 private:
  const Trace& trace_;
  std::vector<Hold> lives_;
  std::vector<double> elapsed_;  // before each kernel
  std::vector<double> host_elapsed_;
  std::vector<std::int64_t> step_bounds_;
};

// Live bytes over one step, cut into slots. The search holds each slot's peak against the budget.
class Profile {
 public:
  // `cuts` has the step's first event, its end, and any in between.
  Profile(std::vector<std::int64_t> cuts, const std::vector<Hold>& holds);

  [[nodiscard]] const std::vector<double>& peaks() const { return peaks_; }
  // How far each slot's peak would rise with these too.
  [[nodiscard]] std::vector<double> rise(const std::vector<Hold>& holds) const;

 private:
  std::vector<std::int64_t> cuts_;
  std::vector<Bytes> live_;  // after each event
  std::vector<double> peaks_;
};

}  // namespace memplan::planner
