#include "planner/timeline.h"

#include <algorithm>
#include <utility>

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
  for (const Op& op : trace.ops)
    elapsed_.push_back(elapsed_.back() + static_cast<double>(op.nanoseconds) * kNano);
  for (const double seconds : host_seconds_of(trace))
    host_elapsed_.push_back(host_elapsed_.back() + slowness * seconds);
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

double Timeline::launch_seconds(std::int64_t first, std::int64_t end) const {
  return host_elapsed_.at(static_cast<std::size_t>(end)) -
         host_elapsed_.at(static_cast<std::size_t>(first));
}

double Timeline::host_seconds(std::int64_t begin, std::int64_t end) const {
  return launch_seconds(kernel_at(begin), kernel_at(std::max(begin, end)));
}

Stretch Timeline::stretch(std::int64_t begin, std::int64_t end) const {
  Stretch all;
  std::int64_t op = kernel_at(begin);
  for (std::int64_t event = begin; event < end; ++event) {
    for (; op < std::ssize(trace_.ops) &&
           std::cmp_equal(trace_.ops[static_cast<std::size_t>(op)].event, event);
         ++op)
      all.launch(launch_seconds(op, op + 1), kernel_seconds(op, op + 1));
    if (trace_.events[static_cast<std::size_t>(event)].kind == EventKind::kSynchronize)
      all.synchronize();
  }
  return all;
}

double Timeline::seconds_between(std::int64_t begin, std::int64_t end) const {
  return stretch(begin, end).after({}).device;
}

std::vector<double> Timeline::step_seconds() const {
  std::vector<double> seconds;
  for (std::size_t i = step_bounds_.size() > 2 ? 2 : 1; i < step_bounds_.size(); ++i)
    seconds.push_back(seconds_between(step_bounds_[i - 1], step_bounds_[i]));
  return seconds;
}

}  // namespace memplan::planner
