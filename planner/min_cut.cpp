#include "planner/min_cut.h"

#include <algorithm>

namespace memplan::planner {

void MinCut::connect(std::size_t from, std::size_t to, double cost) {
  leaving_[from].push_back(edges_.size());
  edges_.push_back({to, cost});
  leaving_[to].push_back(edges_.size());
  edges_.push_back({from, 0});
}

bool MinCut::measure_levels() {
  levels_.assign(leaving_.size(), -1);
  levels_[kSource] = 0;
  std::vector<std::size_t> queue{kSource};
  for (std::size_t i = 0; i < queue.size(); ++i) {
    for (const std::size_t index : leaving_[queue[i]]) {
      const Edge& edge = edges_[index];
      if (edge.room <= 0 || levels_[edge.to] >= 0) continue;
      levels_[edge.to] = levels_[queue[i]] + 1;
      queue.push_back(edge.to);
    }
  }
  return levels_[kSink] >= 0;
}

bool MinCut::push_one_path(std::vector<std::size_t>& tried) {
  std::vector<std::size_t> path;
  for (std::size_t node = kSource; node != kSink;
       node = path.empty() ? kSource : edges_[path.back()].to) {
    if (tried[node] == leaving_[node].size()) {
      if (path.empty()) return false;
      levels_[node] = -1;
      path.pop_back();
    } else if (const std::size_t index = leaving_[node][tried[node]];
               edges_[index].room > 0 && levels_[edges_[index].to] == levels_[node] + 1) {
      path.push_back(index);
    } else {
      ++tried[node];
    }
  }
  double flow = kForbidden;
  for (const std::size_t index : path) flow = std::min(flow, edges_[index].room);
  for (const std::size_t index : path) {
    edges_[index].room -= flow;
    edges_[index ^ 1U].room += flow;
  }
  return true;
}

std::vector<bool> MinCut::solve() {
  while (measure_levels()) {
    std::vector<std::size_t> tried(leaving_.size());
    while (push_one_path(tried)) {
    }
  }
  std::vector<bool> reached(levels_.size());
  std::transform(levels_.begin(), levels_.end(), reached.begin(),
                 [](int level) { return level >= 0; });
  return reached;
}

}  // namespace memplan::planner
