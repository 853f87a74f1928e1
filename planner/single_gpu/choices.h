// The optimisation at the heart of the search: pick one option from each group, so that the step is
// as short as it can be and no capacity is exceeded. It knows nothing of tensors or traces.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

namespace memplan::planner {

// A step is three periods in a row. In each, several lanes work at once, and the period lasts as
// long as its busiest lane. That is quick to add up, and misses the waits between lanes.
enum class Period : std::uint8_t { kForward, kBackward, kUpdate };
enum class Lane : std::uint8_t {
  kCompute,
  kToDevice,
  kToHost,
  kBothWays,
  kPython,
  kCpu,
};
inline constexpr std::size_t kPeriods = 3;
inline constexpr std::size_t kLanes = 6;

// The time that something takes in each lane of each period, and the memory that it uses.
struct Load {
  std::array<double, kPeriods * kLanes> seconds{};
  std::vector<double> bytes;  // held against each of Choices::capacities

  double& on(Period period, Lane lane) {
    return seconds.at(static_cast<std::size_t>(period) * kLanes + static_cast<std::size_t>(lane));
  }
  [[nodiscard]] double step_seconds() const;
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

// Picks that fit and are at least as fast as these, which must fit, by a better measure of time
// than the lanes. It anneals from a low temperature.
Picks refined(const Choices& choices, const Picks& picks,
              const std::function<double(const Picks&)>& time, int moves_per_group);

}  // namespace memplan::planner
