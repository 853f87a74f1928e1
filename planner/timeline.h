// A trace laid out in time: when each allocation lives, and how long the kernels between two events
// take. A point in time is an index into the trace's events.
#pragma once

#include <vector>

#include "core/trace.h"
#include "planner/host_time.h"
#include "planner/pace.h"

namespace memplan::planner {

// Memory that is held over the events from `begin` to before `end`.
struct Hold {
  std::int64_t begin = 0;
  std::int64_t end = 0;
  Bytes bytes = 0;
};

// The trace must outlive it. `slowness` scales the times on the host: see host_slowness().
class Timeline {
 public:
  explicit Timeline(const Trace& trace, double slowness = 1);

  // Its bytes are the upper bound, rounded as the allocator rounds. Pinned memory counts as 0.
  [[nodiscard]] Hold life_of(std::int64_t allocation) const {
    return lives_.at(static_cast<std::size_t>(allocation));
  }
  // The time on the device of `trace.ops[first]` to before `trace.ops[end]`.
  [[nodiscard]] double kernel_seconds(std::int64_t first, std::int64_t end) const;
  // For the ops between two events: the time that the GPU takes to run them, the time that the host
  // takes to launch them, and the time for both if they start idle.
  [[nodiscard]] double device_seconds(std::int64_t begin, std::int64_t end) const;
  [[nodiscard]] double host_seconds(std::int64_t begin, std::int64_t end) const;
  [[nodiscard]] double seconds_between(std::int64_t begin, std::int64_t end) const;
  // The host's time to launch `trace.ops[first]` to before `trace.ops[end]`.
  [[nodiscard]] double launch_seconds(std::int64_t first, std::int64_t end) const;
  // The ops between two events, with the script's waits for the GPU.
  [[nodiscard]] Stretch stretch(std::int64_t begin, std::int64_t end) const;
  // The index of the first op that starts at this event or later.
  [[nodiscard]] std::int64_t kernel_at(std::int64_t event) const;
  // The first event of each step, and the end of the last.
  [[nodiscard]] const std::vector<std::int64_t>& step_bounds() const { return step_bounds_; }
  // The time of each step but the first, which also builds the model. A lone step counts.
  [[nodiscard]] std::vector<double> step_seconds() const;
  [[nodiscard]] Phase phase_of(std::size_t op) const {
    return trace_.sites[trace_.ops[op].site].phase;
  }
  [[nodiscard]] const Trace& trace() const { return trace_; }

 private:
  const Trace& trace_;
  std::vector<Hold> lives_;
  std::vector<double> elapsed_;  // the device's total time before each kernel
  std::vector<double> host_elapsed_;
  std::vector<std::int64_t> step_bounds_;
};

}  // namespace memplan::planner
