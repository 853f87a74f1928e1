#include "planner/single_gpu/choices.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>
#include <utility>

namespace memplan::planner {
namespace {

// pressure() squares each share of a capacity this often, so that the fullest ones dominate.
constexpr int kPressureSquarings = 4;
// A descent stops after this many rounds over all groups, even if it is still improving.
constexpr int kMostDescentRounds = 50;
// If even the leanest picks overrun a capacity by more than this share, annealing is not tried.
constexpr double kHopelessOverrun = 0.1;
// One cooling has moves for each group, counting no fewer and no more groups than these.
constexpr std::size_t kFewestCountedGroups = 10;
constexpr std::size_t kMostCountedGroups = 200;
// With few groups the walk is easily trapped, and there is time to cool it several times. The
// number of coolings is the first constant over the sum of the groups and the second.
constexpr std::size_t kCoolingAllowance = 100;
constexpr std::size_t kCoolingOverhead = 4;
// A cooling starts at this share of one group's part of the step's time.
constexpr double kFirstTemperature = 0.5;
constexpr double kRefiningTemperature = 0.1;
// It ends at this share of its first temperature.
constexpr double kCoolingRatio = 1e-3;
// The price of overrunning a capacity is adjusted once in this many moves.
constexpr std::size_t kMovesPerRepricing = 64;
// It rises while the walk is outside the capacities and falls while it is inside, which keeps the
// walk near the boundary.
constexpr double kOverrunPriceRise = 1.1;
constexpr double kOverrunPriceFall = 0.93;
// It stays within these bounds, so that it can soon come back.
constexpr double kLowestOverrunPrice = 1e-3;
constexpr double kHighestOverrunPrice = 1e6;
// The weight of the work in all lanes in the last descent: small, so that it only breaks near ties.
constexpr double kBusyWeight = 1e-3;

void add_load(Load& sum, const Load& part, double sign) {
  for (std::size_t i = 0; i < sum.seconds.size(); ++i) sum.seconds[i] += sign * part.seconds[i];
  for (std::size_t i = 0; i < sum.bytes.size(); ++i) sum.bytes[i] += sign * part.bytes[i];
}

// Picks, with their running total.
class Point {
 public:
  Point(const Choices& choices, Picks picks)
      : choices_(choices), picks_(std::move(picks)), load_(total(choices, picks_)) {}

  // Returns the option that the group had before.
  std::size_t change(std::size_t group, std::size_t option) {
    const std::size_t old = std::exchange(picks_[group], option);
    add_load(load_, choices_.groups[group][old], -1);
    add_load(load_, choices_.groups[group][option], +1);
    return old;
  }

  // The worst share by which a capacity is overrun; negative if there is room everywhere.
  [[nodiscard]] double overrun() const {
    double worst = -1;
    for (std::size_t i = 0; i < load_.bytes.size(); ++i)
      worst = std::max(worst, load_.bytes[i] / choices_.capacities[i] - 1);
    return worst;
  }

  // A smooth stand-in for overrun(). Unlike that, it also falls when memory is saved away from the
  // worst peak, so a descent does not stall where two peaks are equal.
  [[nodiscard]] double pressure() const {
    double sum = 0;
    for (std::size_t i = 0; i < load_.bytes.size(); ++i) {
      double share = std::max(0.0, load_.bytes[i] / choices_.capacities[i]);
      for (int squaring = 0; squaring < kPressureSquarings; ++squaring) share *= share;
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
    for (int round = 0, improved = 1; improved > 0 && round < kMostDescentRounds; ++round) {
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

// Changes one group, or two, so that one can make room for the other. Two that are alike may trade
// their options, which moves a measure to another layer.
class Move {
 public:
  Move(Point& point, const Choices& choices, std::mt19937_64& random)
      : point_(point),
        first_(random() % choices.groups.size()),
        second_(random() % choices.groups.size()),
        old_first_(point.picks()[first_]),
        old_second_(point.picks()[second_]) {
    const std::size_t first_options = choices.groups[first_].size();
    const std::size_t second_options = choices.groups[second_].size();
    const bool is_pair = random() % 2 == 0;
    const bool trades = is_pair && first_options == second_options && random() % 2 == 0;
    point.change(first_, trades ? old_second_ : random() % first_options);
    if (is_pair) point.change(second_, trades ? old_first_ : random() % second_options);
  }

  void undo() {
    point_.change(second_, old_second_);
    point_.change(first_, old_first_);
  }

 private:
  Point& point_;
  std::size_t first_;
  std::size_t second_;
  std::size_t old_first_;
  std::size_t old_second_;
};

// The fastest picks that fit among those that it visits, with a fixed seed.
template <class Time>
std::optional<Picks> anneal(const Choices& choices, Point point, const Time& time,
                            double first_temperature, int moves_per_group) {
  std::optional<Picks> best;
  double seconds = time(point);
  double best_seconds = HUGE_VAL;
  const auto keep_if_best = [&] {
    if (seconds >= best_seconds || point.overrun() > 0) return;
    best = point.picks();
    best_seconds = seconds;
  };
  keep_if_best();
  const std::size_t groups = choices.groups.size();
  if (groups == 0 || point.overrun() > kHopelessOverrun) return best;

  std::mt19937_64 random(groups);
  const std::size_t moves =
      std::clamp<std::size_t>(groups, kFewestCountedGroups, kMostCountedGroups) *
      static_cast<std::size_t>(moves_per_group);
  // The price of overrunning a capacity by 100%, in multiples of the step's time.
  double price = 1;
  double overrun = std::max(0.0, point.overrun());
  const std::size_t coolings =
      std::max<std::size_t>(1, kCoolingAllowance / (groups + kCoolingOverhead));
  for (std::size_t count = 0; count < coolings * moves; ++count) {
    const double scale = best ? best_seconds : seconds;
    // Each cooling starts hotter than the last, to get over what trapped that one.
    const std::size_t cooling = 1 + count / moves;
    const double temperature =
        scale / static_cast<double>(groups) * first_temperature * static_cast<double>(cooling) *
        std::pow(kCoolingRatio, static_cast<double>(count % moves) / static_cast<double>(moves));
    const auto chance =
        std::generate_canonical<double, std::numeric_limits<double>::digits>(random);
    const double most = seconds + price * scale * overrun - temperature * std::log(chance);
    Move move(point, choices, random);
    const double new_overrun = std::max(0.0, point.overrun());
    const double new_seconds = time(point);
    if (new_seconds + price * scale * new_overrun <= most) {
      seconds = new_seconds;
      overrun = new_overrun;
      keep_if_best();
    } else {
      move.undo();
    }
    if (count % kMovesPerRepricing == 0) {
      price = std::clamp(price * (overrun > 0 ? kOverrunPriceRise : kOverrunPriceFall),
                         kLowestOverrunPrice, kHighestOverrunPrice);
    }
  }
  if (!best) return best;
  // Of equally fast picks, those that copy and recompute least are the safest.
  Point polished(choices, *best);
  polished.descend([&](const Point& p) {
    return p.overrun() > 0 ? HUGE_VAL : time(p) + kBusyWeight * p.busy_seconds();
  });
  return polished.picks();
}

}  // namespace

double Load::step_seconds() const {
  double sum = 0;
  for (const auto* period = seconds.begin(); period != seconds.end(); period += kLanes)
    sum += *std::max_element(period, period + kLanes);
  return sum;
}

Load total(const Choices& choices, const Picks& picks) {
  Load sum = choices.fixed;
  for (std::size_t group = 0; group < picks.size(); ++group)
    add_load(sum, choices.groups[group][picks[group]], +1);
  return sum;
}

Picks leanest(const Choices& choices) {
  Point point(choices, Picks(choices.groups.size()));
  point.descend([](const Point& p) { return p.pressure(); });
  point.descend([](const Point& p) { return std::pair(p.overrun(), p.pressure()); });
  return point.picks();
}

std::optional<Picks> fastest(const Choices& choices, int moves_per_group) {
  return anneal(
      choices, Point(choices, leanest(choices)), [](const Point& p) { return p.seconds(); },
      kFirstTemperature, moves_per_group);
}

Picks refined(const Choices& choices, const Picks& picks,
              const std::function<double(const Picks&)>& time, int moves_per_group) {
  return anneal(
             choices, Point(choices, picks), [&](const Point& p) { return time(p.picks()); },
             kRefiningTemperature, moves_per_group)
      .value_or(picks);
}

}  // namespace memplan::planner
