// The minimum cut of a directed graph, by Dinic's algorithm. It decides which ops to recompute.
#pragma once

#include <cstddef>
#include <vector>

namespace memplan::planner {

class MinCut {
 public:
  static constexpr std::size_t kSource = 0;
  static constexpr std::size_t kSink = 1;
  // The caller numbers its own nodes from here.
  static constexpr std::size_t kFirstNode = 2;
  // The cost of an edge that must not be cut: far above any real cost, yet finite.
  static constexpr double kForbidden = 1e15;

  // `nodes` counts the source and the sink too.
  explicit MinCut(std::size_t nodes) : leaving_(nodes) {}

  // The cut pays `cost` if `from` is on the source's side and `to` is not.
  void connect(std::size_t from, std::size_t to, double cost);
  // For each node, whether it is on the source's side of the cheapest cut. Of equally cheap cuts,
  // it takes the one with the fewest nodes on that side.
  std::vector<bool> solve();

 private:
  struct Edge {
    std::size_t to = 0;
    double room = 0;
  };

  // Finds each node's distance from the source over edges with room. False if the sink is cut off.
  bool measure_levels();
  // Fills one shortest path to the sink. `tried` counts each node's edges that led nowhere.
  bool push_one_path(std::vector<std::size_t>& tried);

  std::vector<Edge> edges_;  // edge i's reverse is edge i ^ 1
  std::vector<std::vector<std::size_t>> leaving_;
  std::vector<int> levels_;
};

}  // namespace memplan::planner
