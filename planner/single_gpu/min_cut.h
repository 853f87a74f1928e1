#pragma once

#include <cstddef>
#include <vector>

namespace memplan::planner {

// Dinic's algorithm. Node 0 is the source, and node 1 the sink.
class MinCut {
 public:
  static constexpr double kForbidden = 1e15;

  explicit MinCut(std::size_t nodes) : leaving_(nodes) {}

  // The cut pays `cost` if `from` is on the source's side and `to` is not.
  void connect(std::size_t from, std::size_t to, double cost);
  // For each node, whether it is on the source's side of the cheapest cut with the fewest such
  // nodes.
  std::vector<bool> solve();

 private:
  struct Edge {
    std::size_t to = 0;
    double room = 0;
  };

  bool measure_levels();
  bool push_one_path(std::vector<std::size_t>& tried);

  std::vector<Edge> edges_;  // each is beside its reverse
  std::vector<std::vector<std::size_t>> leaving_;
  std::vector<int> levels_;
};

}  // namespace memplan::planner
