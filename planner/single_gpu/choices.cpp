#include "planner/single_gpu/choices.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <tuple>
#include <utility>

namespace memplan::planner {
namespace {

void add(Load& sum, const Load& part, double sign) {
  for (std::size_t i = 0; i < sum.seconds.size(); ++i) sum.seconds[i] += sign * part.seconds[i];
  for (std::size_t i = 0; i < sum.bytes.size(); ++i) sum.bytes[i] += sign * part.bytes[i];
}

// Picks, with their running total.
class Point {
 public:
  Point(const Choices& choices, Picks picks)
      : choices_(choices), picks_(std::move(picks)), load_(total(choices, picks_)) {}

  std::size_t change(std::size_t group, std::size_t option) {
    const std::size_t old = std::exchange(picks_[group], option);
    add(load_, choices_.groups[group][old], -1);
    add(load_, choices_.groups[group][option], +1);
    return old;
  }

  // The worst share by which a capacity is overrun; negative if there is room everywhere.
  [[nodiscard]] double overrun() const {
    double worst = -1;
    for (std::size_t i = 0; i < load_.bytes.size(); ++i)
      worst = std::max(worst, load_.bytes[i] / choices_.capacities[i] - 1);
    return worst;
  }

  // A smooth stand-in for it, which also rewards progress where the peak is not.
  [[nodiscard]] double pressure() const {
    double sum = 0;
    for (std::size_t i = 0; i < load_.bytes.size(); ++i) {
      double share = std::max(0.0, load_.bytes[i] / choices_.capacities[i]);
      for (int squaring = 0; squaring < 4; ++squaring) share *= share;
      sum += share;
    }
    return sum;
  }

  [[nodiscard]] double seconds() const { return load_.step_seconds(); }
  [[nodiscard]] double busy_seconds() const {
    return std::reduce(load_.seconds.begin(), load_.seconds.end());
  }
  [[nodiscard]] const Picks& picks() const { return picks_; }

  // Changes one group at a time for as long as that lowers the cost.
  template <class Cost>
  void descend(const Cost& cost) {
    auto best = cost(*this);
    for (int round = 0, improved = 1; improved > 0 && round < 50; ++round) {
      improved = 0;
      for (std::size_t group = 0; group < picks_.size(); ++group) {
        for (std::size_t option = 0; option < choices_.groups[group].size(); ++option) {
          const std::size_t old = change(group, option);
          if (const auto now = cost(*this); option != old && now < best) {
            best = now;
            ++improved;
          } else {
            change(group, old);
          }
        }
      }
    }
  }

 private:
  const Choices& choices_;
  Picks picks_;
  Load load_;
};

}  // namespace

double Load::step_seconds() const {
  double sum = 0;
  for (const auto* period = seconds.begin(); period != seconds.end(); period += kLanes)
    sum += *std::max_element(period, period + kLanes);
  return sum;
}

Lane Load::bottleneck(Period period) const {
  const auto* lanes = seconds.begin() + static_cast<std::size_t>(period) * kLanes;
  return static_cast<Lane>(std::max_element(lanes, lanes + kLanes) - lanes);
}

Load total(const Choices& choices, const Picks& picks) {
  Load sum = choices.fixed;
  for (std::size_t group = 0; group < picks.size(); ++group)
    add(sum, choices.groups[group][picks[group]], +1);
  return sum;
}

Picks leanest(const Choices& choices) {
  Point point(choices, Picks(choices.groups.size()));
  point.descend([](const Point& p) { return p.pressure(); });
  point.descend([](const Point& p) { return std::pair(p.overrun(), p.pressure()); });
  return point.picks();
}

std::optional<Picks> fastest(const Choices& choices, int moves_per_group) {
  Point point(choices, leanest(choices));
  std::optional<Picks> best;
  double best_seconds = HUGE_VAL;
  const auto keep_if_best = [&] {
    if (point.seconds() >= best_seconds || point.overrun() > 0) return;
    best = point.picks();
    best_seconds = point.seconds();
  };
  keep_if_best();
  const std::size_t groups = choices.groups.size();
  if (groups == 0 || point.overrun() > 0.1) return best;

  std::mt19937_64 random(groups);
  const std::size_t moves =
      std::clamp<std::size_t>(groups, 10, 200) * static_cast<std::size_t>(moves_per_group);
  // The price of overrunning rises while the walk is outside the capacities, and falls while it is
  // inside.
  double price = 1;
  // Few groups make a rugged landscape, and leave time to cool it several times.
  const std::size_t coolings = std::max<std::size_t>(1, 100 / (groups + 4));
  for (std::size_t move = 0; move < coolings * moves; ++move) {
    const double scale = best ? best_seconds : point.seconds();
    const double temperature =
        scale / static_cast<double>(groups) * 0.5 *
        std::pow(1e-3, static_cast<double>(move % moves) / static_cast<double>(moves));
    const auto cost = [&] {
      return point.seconds() + price * scale * std::max(0.0, point.overrun());
    };
    const double before = cost();
    const std::size_t first = random() % groups;
    const std::size_t second = random() % groups;
    const bool pair = random() % 2 == 0;
    const std::size_t old_first = point.change(first, random() % choices.groups[first].size());
    const std::size_t old_second =
        pair ? point.change(second, random() % choices.groups[second].size()) : 0;
    if (cost() - before <= -temperature * std::log(std::generate_canonical<double, 53>(random))) {
      keep_if_best();
    } else {
      if (pair) point.change(second, old_second);
      point.change(first, old_first);
    }
    if (move % 64 == 0) price = std::clamp(price * (point.overrun() > 0 ? 1.1 : 0.93), 1e-3, 1e6);
  }
  if (!best) return best;
  // Of equally fast picks, those that copy and recompute least are the safest.
  Point polished(choices, *best);
  polished.descend([&](const Point& p) {
    return std::tuple(p.overrun() > 0, p.seconds() + 1e-3 * p.busy_seconds());
  });
  return polished.picks();
}

}  // namespace memplan::planner
