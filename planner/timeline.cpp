#include "planner/timeline.h"

#include <algorithm>

#include "planner/transfer_time.h"

namespace memplan::planner {
namespace {

// PyTorch's allocator rounds every request up to a multiple of this.
constexpr Bytes kBlockRounding = 512;

}  // namespace

Timeline::Timeline(const Trace& trace, double slowness)
    : trace_(trace),
      lives_(trace.allocations.size()),
      elapsed_{0},
      host_elapsed_{0},
      step_bounds_{0} {
  for (std::int64_t i = 0; const Event& event : trace.events) {
    if (event.kind == EventKind::kAlloc) {
      const Allocation& allocation = trace.allocations[event.allocation];
      lives_[event.allocation] = {
          i, std::ssize(trace.events),
          allocation.pinned ? 0 : round_up(allocation.upper_bytes, kBlockRounding)};
    }
    if (event.kind == EventKind::kFree) lives_[event.allocation].end = i;
    if (event.kind == EventKind::kStepEnd) step_bounds_.push_back(i + 1);
    ++i;
  }
  for (std::size_t i = 0; const Op& op : trace.ops) {
    elapsed_.push_back(elapsed_.back() + static_cast<double>(op.nanoseconds) * kNano);
    host_elapsed_.push_back(host_elapsed_.back() + slowness * host_seconds_of(trace, i++));
  }
}

double Timeline::kernel_seconds(std::int64_t first, std::int64_t end) const {
  return elapsed_.at(static_cast<std::size_t>(end)) - elapsed_.at(static_cast<std::size_t>(first));
}

std::int64_t Timeline::kernel_at(std::int64_t event) const {
  return std::ranges::lower_bound(trace_.ops, static_cast<std::uint64_t>(event), {}, &Op::event) -
         trace_.ops.begin();
}

double Timeline::device_seconds(std::int64_t begin, std::int64_t end) const {
  return kernel_seconds(kernel_at(begin), kernel_at(std::max(begin, end)));
}

double Timeline::host_seconds(std::int64_t begin, std::int64_t end) const {
  return host_elapsed_[static_cast<std::size_t>(kernel_at(std::max(begin, end)))] -
         host_elapsed_[static_cast<std::size_t>(kernel_at(begin))];
}

double Timeline::seconds_between(std::int64_t begin, std::int64_t end) const {
  return std::max(device_seconds(begin, end), host_seconds(begin, end));
}

double Timeline::seconds_per_step() const {
  const std::size_t skipped = step_bounds_.size() > 2 ? 1 : 0;
  const std::size_t steps = step_bounds_.size() - 1 - skipped;
  return steps == 0 ? 0
                    : seconds_between(step_bounds_[skipped], step_bounds_.back()) /
                          static_cast<double>(steps);
}

}  // namespace memplan::planner
