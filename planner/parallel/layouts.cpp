#include "planner/parallel/layouts.h"

#include <limits>
#include <ranges>

namespace memplan::planner {
namespace {

// More micro-batches than this for each stage take more buffers, and hardly shorten the time that
// the pipeline idles.
constexpr std::int64_t kMicroBatchesPerStage = 16;
// The bisection on the worst stage's cost stops when its bounds are within this share.
constexpr double kBalanceTolerance = 1e-3;
// The cost of a stage that does not fit.
constexpr double kForever = std::numeric_limits<double>::infinity();

using Stages = std::vector<StageChoice>;

// Cuts a model's layers into pipeline stages.
class Cutter {
 public:
  Cutter(const StageModel& model, const Variant& variant, std::int64_t stages, bool is_portable)
      : model_(model),
        layers_(std::ssize(variant.layers)),
        stages_(stages),
        is_portable_(is_portable),
        can_lighten_(!is_portable && std::ranges::all_of(variant.layers, [](const Part& layer) {
          return layer.light_saving > 0;
        })) {}

  // The cut whose slowest stage is quickest, among those that keep every stage within the limit.
  [[nodiscard]] std::optional<Stages> fastest(double limit) const {
    return balance([&](std::int64_t stage, std::int64_t first, std::int64_t end) {
      const StageChoice choice = cheapest(stage, first, end, limit);
      return std::pair(choice, choice.peak <= limit ? choice.seconds : kForever);
    });
  }

  // The cut whose highest peak is lowest.
  [[nodiscard]] Stages leanest() const {
    return *balance([&](std::int64_t stage, std::int64_t first, std::int64_t end) {
      const StageChoice choice = cheapest(stage, first, end, 0);
      return std::pair(choice, choice.peak);
    });
  }

 private:
  // The stage with the fewest measures that make it fit, or else at its leanest. Measures are added
  // one layer at a time: first the layers are lightened, then they are recomputed whole, and then
  // their inputs are offloaded.
  [[nodiscard]] StageChoice cheapest(std::int64_t stage, std::int64_t first, std::int64_t end,
                                     double limit) const {
    const std::int64_t count = end - first;
    // How many measures come before the first whole recomputation.
    const std::int64_t rung = can_lighten_ ? count : 0;
    const auto with = [&](std::int64_t measures) {
      const std::int64_t recomputed = std::clamp<std::int64_t>(measures - rung, 0, count);
      return model_.price(
          stage, {first, end, recomputed, std::max<std::int64_t>(0, measures - rung - count),
                  std::max<std::int64_t>(0, std::min(measures, rung) - recomputed)});
    };
    const StageChoice plain = with(0);
    if (plain.peak <= limit || count == 0) return plain;
    const std::int64_t most = is_portable_ ? count : rung + 2 * count;
    const auto amounts = std::views::iota(is_portable_ ? count : 1, most);
    const auto fitting = std::ranges::partition_point(
        amounts, [&](std::int64_t measures) { return with(measures).peak > limit; });
    const StageChoice found = with(fitting == amounts.end() ? most : *fitting);
    return found.peak < plain.peak ? found : plain;
  }

  // Each stage in turn takes as many layers as keep its cost under the bound.
  template <class Cost>
  [[nodiscard]] std::optional<std::pair<Stages, double>> fill(const Cost& cost,
                                                              double bound) const {
    Stages stages;
    double worst = 0;
    for (std::int64_t stage = 0, first = 0; stage < stages_; ++stage) {
      std::int64_t end = layers_;
      if (stage + 1 < stages_) {
        const auto ends = std::views::iota(first + 1, layers_ - (stages_ - stage) + 2);
        const auto over = std::ranges::partition_point(
            ends, [&](std::int64_t each) { return cost(stage, first, each).second < bound; });
        end = first + std::max<std::int64_t>(1, over - ends.begin());
      }
      const auto [choice, price] = cost(stage, first, end);
      if (price >= bound) return std::nullopt;
      stages.push_back(choice);
      worst = std::max(worst, price);
      first = end;
    }
    return std::pair(stages, worst);
  }

  // Bisects for the lowest bound on the cost of a stage under which fill() places every layer.
  template <class Cost>
  [[nodiscard]] std::optional<Stages> balance(const Cost& cost) const {
    auto best = fill(cost, kForever);
    if (!best) return std::nullopt;
    for (double low = 0; stages_ > 1 && best->second - low > kBalanceTolerance * best->second;) {
      const double middle = (low + best->second) / 2;
      if (auto found = fill(cost, middle)) {
        best = std::move(found);
      } else {
        low = middle;
      }
    }
    return best->first;
  }

  const StageModel& model_;
  std::int64_t layers_;
  std::int64_t stages_;
  bool is_portable_;
  bool can_lighten_;
};

Layout assemble(std::size_t variant, Schedule schedule, Stages stages) {
  const auto most = [&](double StageChoice::* field) {
    return std::ranges::max(stages, {}, field).*field;
  };
  // One micro-batch passes every stage, and the rest follow at the pace of the slowest.
  double run = static_cast<double>(schedule.micro_batches - 1) * most(&StageChoice::seconds) +
               most(&StageChoice::run_seconds);
  for (const StageChoice& stage : stages) run += stage.seconds;
  const double seconds =
      static_cast<double>(schedule.accumulation) * run + most(&StageChoice::step_seconds);
  const double peak = most(&StageChoice::peak);
  return {variant, schedule, std::move(stages), peak, seconds};
}

// The ways to split a step's passes into runs of the pipeline, each with and without offloaded
// state. The 1F1B schedule needs at least one micro-batch for each stage.
std::vector<Schedule> schedules(std::int64_t passes, std::int64_t stages) {
  std::vector<Schedule> all;
  const std::int64_t most = stages == 1 ? 1 : std::min(passes, kMicroBatchesPerStage * stages);
  for (std::int64_t count = stages; count <= most; ++count) {
    if (passes % count != 0) continue;
    for (const bool offloads : {false, true}) all.push_back({count, passes / count, offloads});
  }
  return all;
}

}  // namespace

std::optional<Layout> best_layout(const Workload& workload, Degrees degrees, double limit) {
  std::optional<Layout> fastest;
  std::optional<Layout> leanest;
  for (std::size_t index = 0; index < workload.variants.size(); ++index) {
    const Variant& variant = workload.variants[index];
    const std::int64_t rows = degrees.dp * degrees.shard * variant.rows;
    const std::int64_t layers = std::ssize(variant.layers);
    if (variant.tp != degrees.tp || workload.batch % rows != 0 ||
        degrees.pp > std::max<std::int64_t>(1, layers))
      continue;
    StageModel model(variant, workload.optimizer, workload.cluster, degrees);
    const Cutter cutter(model, variant, degrees.pp, workload.is_portable);
    for (const Schedule& schedule : schedules(workload.batch / rows, degrees.pp)) {
      model.set_schedule(schedule);
      if (auto stages = cutter.fastest(limit)) {
        Layout found = assemble(index, schedule, std::move(*stages));
        if (!fastest || found.seconds < fastest->seconds) fastest = std::move(found);
      } else if (!fastest) {
        Layout found = assemble(index, schedule, cutter.leanest());
        if (!leanest || found.peak < leanest->peak) leanest = std::move(found);
      }
    }
  }
  return fastest ? fastest : leanest;
}

}  // namespace memplan::planner
