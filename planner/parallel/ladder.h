// Orders the measures that a stage's layers can take, from the cheapest for each byte to the
// dearest. A rung gives every layer the option that is best at one price of memory. A stage climbs
// to the next rung one layer at a time, from its first layer on, and its level counts those moves.
#pragma once

#include <optional>
#include <vector>

#include "planner/parallel/layer_options.h"

namespace memplan::planner {

// What the measures of a stage come to.
struct StageRelief {
  Relief all;
  Relief last;         // of its last layer
  Relief before_last;  // and of the one before that
  Relief first;
};

StageRelief stage_relief(std::span<const Relief> layers);

class Ladder {
 public:
  // One of the model's kinds of layer.
  struct Kind {
    std::vector<LayerOption> options;
    double collective_seconds = 0;  // in its forward pass
  };

  // `layers` has each layer's index into `kinds`.
  Ladder(const std::vector<Kind>& kinds, std::vector<std::size_t> layers);

  // The highest level of a stage with so many layers.
  [[nodiscard]] std::int64_t top(std::int64_t layers) const {
    return (std::ssize(rungs_) - 1) * layers;
  }
  // For a stage that has the layers [first, end).
  [[nodiscard]] StageRelief relief_at(std::int64_t first, std::int64_t end,
                                      std::int64_t level) const;
  // Each of those layers' index into its kind's options, unless it keeps everything.
  [[nodiscard]] std::vector<std::optional<std::size_t>> options_at(std::int64_t first,
                                                                   std::int64_t end,
                                                                   std::int64_t level) const;

 private:
  struct Rung {
    std::vector<std::optional<std::size_t>> options;  // for each kind
    std::vector<Relief> before;                       // the sum of the layers before each

    [[nodiscard]] Relief sum(std::int64_t first, std::int64_t end) const {
      return before[static_cast<std::size_t>(end)] - before[static_cast<std::size_t>(first)];
    }
  };

  [[nodiscard]] const Rung& rung_of(std::int64_t position, std::int64_t count,
                                    std::int64_t level) const;

  std::vector<std::size_t> layers_;
  std::vector<Rung> rungs_;  // the first keeps everything
};

}  // namespace memplan::planner
