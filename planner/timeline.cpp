#include "planner/timeline.h"

#include <algorithm>
#include <numeric>

namespace memplan::planner {
namespace {

// What Python, autograd, the dispatcher and the driver take for one op.
double host_seconds_of(const Trace& trace, std::size_t index) {
  const Op& op = trace.ops[index];
  const double library = op.flops > 0 ? 85e-6 : 0;
  switch (trace.sites[op.site].phase) {
    case Phase::kOptimizer:
      return 100e-6 + 2.5e-6 * static_cast<double>(operands_of(trace, index).size());
    case Phase::kRecompute:
      return library + 60e-6;
    default:
      return op.nanoseconds == 0 ? 0 : library + 20e-6;
  }
}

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
      lives_[event.allocation] = {i, std::ssize(trace.events),
                                  allocation.pinned ? 0 : round_up(allocation.upper_bytes, 512)};
    }
    if (event.kind == EventKind::kFree) lives_[event.allocation].end = i;
    if (event.kind == EventKind::kStepEnd) step_bounds_.push_back(i + 1);
    ++i;
  }
  for (std::size_t i = 0; const Op& op : trace.ops) {
    elapsed_.push_back(elapsed_.back() + static_cast<double>(op.nanoseconds) * 1e-9);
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

Profile::Profile(std::vector<std::int64_t> cuts, const std::vector<Hold>& holds)
    : cuts_(std::move(cuts)) {
  std::ranges::sort(cuts_);
  cuts_.erase(std::unique(cuts_.begin(), cuts_.end()), cuts_.end());
  const std::int64_t first = cuts_.front();
  live_.resize(static_cast<std::size_t>(cuts_.back() - first + 1));
  const auto at = [&](std::int64_t event) {
    return live_.begin() + (std::clamp(event, first, cuts_.back()) - first);
  };
  for (const Hold& hold : holds) {
    if (hold.begin >= hold.end) continue;
    *at(hold.begin) += hold.bytes;
    *at(hold.end) -= hold.bytes;
  }
  std::partial_sum(live_.begin(), live_.end(), live_.begin());
  for (std::size_t slot = 0; slot + 1 < cuts_.size(); ++slot) {
    peaks_.push_back(static_cast<double>(*std::max_element(at(cuts_[slot]), at(cuts_[slot + 1]))));
  }
}

std::vector<double> Profile::rise(const std::vector<Hold>& holds) const {
  std::vector<std::pair<std::int64_t, Bytes>> changes;
  for (const Hold& hold : holds) {
    if (hold.begin >= hold.end) continue;
    changes.emplace_back(hold.begin, hold.bytes);
    changes.emplace_back(hold.end, -hold.bytes);
  }
  std::ranges::sort(changes);
  std::vector<double> rises(peaks_.size());
  auto change = changes.begin();
  Bytes extra = 0;
  const auto reach = [&](std::int64_t event) {
    for (; change != changes.end() && change->first <= event; ++change) extra += change->second;
  };
  for (std::size_t slot = 0; slot < rises.size(); ++slot) {
    reach(cuts_[slot]);
    if (change == changes.end() || change->first >= cuts_[slot + 1]) {
      rises[slot] = static_cast<double>(extra);
      continue;
    }
    Bytes peak = 0;
    for (std::int64_t event = cuts_[slot]; event < cuts_[slot + 1]; ++event) {
      reach(event);
      peak = std::max(peak, live_[static_cast<std::size_t>(event - cuts_.front())] + extra);
    }
    rises[slot] = static_cast<double>(peak) - peaks_[slot];
  }
  return rises;
}

}  // namespace memplan::planner
