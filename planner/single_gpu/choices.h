// The optimisation at the heart of the search: pick one option from each group, so that the step is
// as short as it can be and no capacity is exceeded. It knows nothing of tensors or traces.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

namespace memplan::planner {

// A step is three periods in a row. In each, several lanes work at once, and the period lasts as
// long as its busiest lane.
enum class Period : std::uint8_t { kForward, kBackward, kUpdate };
enum class Lane : std::uint8_t {
  kCompute,
  kToDevice,
  kToHost,
  kBothWays,
  kPython,
  kCpu,
  // Some CPU work can run in only a half, a quarter or an eighth of the period. It also counts in
  // these lanes, multiplied by 2, 4 or 8, which gives the length of period that it needs.
  kCpuInHalf,
  kCpuInQuarter,
  kCpuInEighth,
};
inline constexpr std::size_t kPeriods = 3;
inline constexpr std::size_t kLanes = 9;

// The time that something takes in each lane of each period, and the memory that it uses.
struct Load {
  std::array<double, kPeriods * kLanes> seconds{};
  std::vector<double> bytes;  // held against each of Choices::capacities

  double& on(Period period, Lane lane) {
    return seconds.at(static_cast<std::size_t>(period) * kLanes + static_cast<std::size_t>(lane));
  }
  [[nodiscard]] double step_seconds() const;
  [[nodiscard]] Lane bottleneck(Period period) const;
};

struct Choices {
  Load fixed;  // whatever is picked
  std::vector<std::vector<Load>> groups;
  std::vector<double> capacities;
};

// The index of the picked option in each group.
using Picks = std::vector<std::size_t>;

Load total(const Choices& choices, const Picks& picks);

// The picks that overrun the capacities least, whatever their time. It is a local search.
Picks leanest(const Choices& choices);

// How hard the search tries unless it is told otherwise.
inline constexpr int kDefaultMovesPerGroup = 3000;

// The fastest picks that fit, by simulated annealing from the leanest ones with a fixed seed. Empty
// if it finds none that fit.
std::optional<Picks> fastest(const Choices& choices, int moves_per_group = kDefaultMovesPerGroup);

}  // namespace memplan::planner
