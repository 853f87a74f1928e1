#include "planner/parallel/ladder.h"

#include <limits>
#include <numeric>

namespace memplan::planner {
namespace {

// An option for each kind of layer, and the sum of all layers' seconds less the worth of their
// savings.
struct RungPicks {
  std::vector<std::optional<std::size_t>> options;
  double cost = 0;
};

Relief with_collectives(const Ladder::Kind& kind, std::optional<std::size_t> index) {
  if (!index) return {};
  const LayerOption& option = kind.options[*index];
  return option.relief + Relief{.seconds = option.is_checkpoint ? kind.collective_seconds : 0};
}

// The best among the whole checkpoints, or among the other options and keeping everything.
RungPicks pick(const std::vector<Ladder::Kind>& kinds, const std::vector<double>& counts,
               double price, bool is_whole) {
  RungPicks picks;
  for (std::size_t kind = 0; kind < kinds.size(); ++kind) {
    std::optional<std::size_t>& best = picks.options.emplace_back();
    double least = is_whole ? std::numeric_limits<double>::infinity() : 0;
    for (std::size_t i = 0; i < kinds[kind].options.size(); ++i) {
      const Relief relief = with_collectives(kinds[kind], i);
      const double cost = relief.seconds - price * relief.saving;
      if (kinds[kind].options[i].is_whole != is_whole || cost >= least) continue;
      least = cost;
      best = i;
    }
    if (counts[kind] > 0) picks.cost += counts[kind] * least;
  }
  return picks;
}

}  // namespace

StageRelief stage_relief(std::span<const Relief> layers) {
  const std::size_t count = layers.size();
  return {std::accumulate(layers.begin(), layers.end(), Relief()),
          count > 0 ? layers[count - 1] : Relief(), count > 1 ? layers[count - 2] : Relief(),
          count > 0 ? layers[0] : Relief()};
}

Ladder::Ladder(const std::vector<Kind>& kinds, std::vector<std::size_t> layers)
    : layers_(std::move(layers)) {
  std::vector<double> counts(kinds.size());
  for (const std::size_t kind : layers_) ++counts.at(kind);
  const auto add = [&](std::vector<std::optional<std::size_t>> options) {
    if (!rungs_.empty() && rungs_.back().options == options) return;
    Rung& rung = rungs_.emplace_back(Rung{std::move(options), {Relief()}});
    for (const std::size_t kind : layers_)
      rung.before.push_back(rung.before.back() + with_collectives(kinds[kind], rung.options[kind]));
  };
  add(std::vector<std::optional<std::size_t>>(kinds.size()));
  // A layout counts its whole checkpoints from the first layer on, so no other rung follows theirs.
  bool is_whole = false;
  for (const double price : prices_of_memory()) {
    RungPicks whole = pick(kinds, counts, price, true);
    RungPicks other = pick(kinds, counts, price, false);
    is_whole = is_whole || whole.cost < other.cost;
    add(std::move(is_whole ? whole.options : other.options));
  }
}

const Ladder::Rung& Ladder::rung_of(std::int64_t position, std::int64_t count,
                                    std::int64_t level) const {
  return rungs_.at(static_cast<std::size_t>(level / count + (position < level % count ? 1 : 0)));
}

StageRelief Ladder::relief_at(std::int64_t first, std::int64_t end, std::int64_t level) const {
  if (level == 0) return {};
  const std::int64_t count = end - first;
  const auto of_layers = [&](std::int64_t from, std::int64_t to) {
    return from < first ? Relief() : rung_of(from - first, count, level).sum(from, to);
  };
  const std::int64_t climbed = first + level % count;
  return {of_layers(first, climbed) + of_layers(climbed, end), of_layers(end - 1, end),
          of_layers(end - 2, end - 1), of_layers(first, first + 1)};
}

std::vector<std::optional<std::size_t>> Ladder::options_at(std::int64_t first, std::int64_t end,
                                                           std::int64_t level) const {
  std::vector<std::optional<std::size_t>> options;
  for (std::int64_t layer = first; layer < end; ++layer) {
    const Rung& rung = rung_of(layer - first, end - first, level);
    options.push_back(rung.options[layers_[static_cast<std::size_t>(layer)]]);
  }
  return options;
}

}  // namespace memplan::planner
