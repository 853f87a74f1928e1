#include "planner/single_gpu/live_bytes.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace memplan::planner {

LiveBytes::LiveBytes(std::vector<std::int64_t> cuts, const std::vector<Hold>& holds)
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
  for (std::size_t interval = 0; interval + 1 < cuts_.size(); ++interval) {
    peaks_.push_back(
        static_cast<double>(*std::max_element(at(cuts_[interval]), at(cuts_[interval + 1]))));
  }
}

std::vector<double> LiveBytes::rise(const std::vector<Hold>& holds) const {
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
  for (std::size_t interval = 0; interval < rises.size(); ++interval) {
    reach(cuts_[interval]);
    // If the added bytes stay the same over the interval, its peak rises by just that much.
    if (change == changes.end() || change->first >= cuts_[interval + 1]) {
      rises[interval] = static_cast<double>(extra);
      continue;
    }
    Bytes peak = 0;
    for (std::int64_t event = cuts_[interval]; event < cuts_[interval + 1]; ++event) {
      reach(event);
      peak = std::max(peak, live_[static_cast<std::size_t>(event - cuts_.front())] + extra);
    }
    rises[interval] = static_cast<double>(peak) - peaks_[interval];
  }
  return rises;
}

}  // namespace memplan::planner
