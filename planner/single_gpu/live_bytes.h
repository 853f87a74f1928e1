// Live bytes over a run of events, reduced to one peak for each of a few intervals. The search
// compares those peaks with the budget, which is far quicker than comparing every event.
#pragma once

#include <vector>

#include "planner/timeline.h"

namespace memplan::planner {

class LiveBytes {
 public:
  // `cuts` are the events that bound the intervals, in any order: {0, 10, 4} gives the intervals
  // [0, 4) and [4, 10).
  LiveBytes(std::vector<std::int64_t> cuts, const std::vector<Hold>& holds);

  [[nodiscard]] const std::vector<double>& peaks() const { return peaks_; }
  // How far each interval's peak would rise if these holds were added.
  [[nodiscard]] std::vector<double> rise(const std::vector<Hold>& holds) const;

 private:
  std::vector<std::int64_t> cuts_;
  std::vector<Bytes> live_;  // after each event
  std::vector<double> peaks_;
};

}  // namespace memplan::planner
