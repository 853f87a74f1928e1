#pragma once

#include <algorithm>
#include <cstdint>

namespace memplan::planner {

// Ranks are numbered with `tp` fastest, then `shard`, `dp` and `pp`.
struct Degrees {
  std::int64_t dp = 1;  // replicas
  std::int64_t shard = 1;
  std::int64_t tp = 1;
  std::int64_t pp = 1;
};

// Prices collectives as rings. Rates are bytes a second, for each GPU and in each direction.
struct Cluster {
  std::int64_t node_size = 8;
  double node_rate = 0;
  double network_rate = 0;
  double host_rate = 0;  // between a GPU and its host

  // An all-gather or a reduce-scatter of `bytes` in all, among `size` ranks that are `stride`
  // apart. An all-reduce is one of each.
  [[nodiscard]] double pass(double bytes, std::int64_t size, std::int64_t stride) const {
    if (size == 1 || bytes == 0) return 0;
    const auto ranks = static_cast<double>(size);
    const bool is_local = size * stride <= node_size;
    // Each member on a node adds its own link to the network.
    const auto links = static_cast<double>(std::clamp<std::int64_t>(node_size / stride, 1, size));
    const double rate = is_local ? node_rate : std::min(node_rate, links * network_rate);
    return kLaunch + (ranks - 1) * kLocalHop + (is_local ? 0 : ranks / links * kNetworkHop) +
           bytes * (ranks - 1) / ranks / rate;
  }

  // From one pipeline stage to the next.
  [[nodiscard]] double hand_over(double bytes, std::int64_t gpus) const {
    return kLaunch + bytes / (gpus <= node_size ? node_rate : network_rate);
  }

 private:
  static constexpr double kLaunch = 20e-6;
  static constexpr double kLocalHop = 1e-6;
  static constexpr double kNetworkHop = 5e-6;
};

}  // namespace memplan::planner
