#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

// The search proper: pick one option from each group, to finish soonest within every capacity.
namespace memplan::planner {

// A step is three phases in a row. Each lasts as long as the busiest of its lanes, which run at
// once.
enum class Period : std::uint8_t { kForward, kBackward, kUpdate };
enum class Lane : std::uint8_t {
  kCompute,
  kToDevice,
  kToHost,
  kBothWays,
  kPython,
  kCpu,
  // CPU work that is confined to a half, a quarter or an eighth of the period, scaled up to the
  // whole.
  kCpuInHalf,
  kCpuInQuarter,
  kCpuInEighth,
};
inline constexpr std::size_t kPeriods = 3;
inline constexpr std::size_t kLanes = 9;

struct Load {
  std::array<double, kPeriods * kLanes> seconds{};
  std::vector<double> bytes;  // of each resource

  double& on(Period period, Lane lane) {
    return seconds.at(static_cast<std::size_t>(period) * kLanes + static_cast<std::size_t>(lane));
  }
  [[nodiscard]] double step_seconds() const;
  [[nodiscard]] Lane bottleneck(Period period) const;
};

struct Choices {
  Load fixed;
  std::vector<std::vector<Load>> groups;
  std::vector<double> capacities;
};

using Picks = std::vector<std::size_t>;

Load total(const Choices& choices, const Picks& picks);

// Those that overrun the capacities least, whatever their time.
Picks leanest(const Choices& choices);

// Simulated annealing from the leanest picks, with a fixed seed. Empty if even those do not fit.
std::optional<Picks> fastest(const Choices& choices, int moves_per_group = 3000);

}  // namespace memplan::planner
