#include "planner/parallel/layouts.h"

#include <cmath>
#include <ranges>

namespace memplan::planner {
namespace {

// More micro-batches than this for each stage take more buffers, and hardly shorten the time that
// the pipeline idles.
constexpr std::int64_t kMicroBatchesPerStage = 16;
// No stage but the last gets more than about so many times an even share of the layers.
constexpr std::int64_t kMostShares = 3;
// The bisection on the worst stage's cost stops when its bounds are within this share.
constexpr double kBalanceTolerance = 1e-3;
// An uneven cut can lower the mean of the stages' peaks, but not below this share of an even cut's.
constexpr double kUnevenGain = 0.8;
// The cost of a stage that does not fit.
constexpr double kForever = std::numeric_limits<double>::infinity();

using Stages = std::vector<StageChoice>;

// Cuts a model's layers into pipeline stages.
class Cutter {
 public:
  // `fixed_ends` has the end of each stage's layers, unless the cutter is to choose them.
  Cutter(const StageModel& model, const Variant& variant, std::int64_t stages, bool is_portable,
         std::vector<std::int64_t> fixed_ends)
      : model_(model),
        fixed_ends_(std::move(fixed_ends)),
        layers_(std::ssize(variant.layers)),
        stages_(stages),
        is_portable_(is_portable) {}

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

  // What the stages of an even cut come to on average, with no measures and with all of them. No
  // cut's worst stage is much quicker, or much leaner.
  struct Bounds {
    double seconds = 0;
    double peak = 0;
  };
  [[nodiscard]] Bounds bounds() const {
    Bounds mean;
    for (std::int64_t stage = 0; stage < stages_; ++stage) {
      const std::int64_t first = layers_ * stage / stages_;
      const std::int64_t end = layers_ * (stage + 1) / stages_;
      const StageChoice plain = model_.price(stage, {first, end});
      const double lean = model_.price(stage, {first, end, model_.ladder().top(end - first)}).peak;
      mean.seconds += plain.seconds / static_cast<double>(stages_);
      mean.peak += std::min(plain.peak, lean) / static_cast<double>(stages_);
    }
    return mean;
  }

 private:
  // The stage at the lowest level at which it fits, or else at its leanest.
  [[nodiscard]] StageChoice cheapest(std::int64_t stage, std::int64_t first, std::int64_t end,
                                     double limit) const {
    const std::int64_t count = end - first;
    const auto with = [&](std::int64_t level) { return model_.price(stage, {first, end, level}); };
    const StageChoice plain = with(0);
    if (plain.peak <= limit || count == 0) return plain;
    const std::int64_t top = model_.ladder().top(count);
    StageChoice found = with(top);
    if (found.peak <= limit && !is_portable_ && top > 1) {
      const auto levels = std::views::iota(std::int64_t{1}, top);
      const auto fitting = std::ranges::partition_point(
          levels, [&](std::int64_t level) { return with(level).peak > limit; });
      if (fitting != levels.end()) found = with(*fitting);
    }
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
      if (!fixed_ends_.empty()) {
        end = fixed_ends_[static_cast<std::size_t>(stage)];
      } else if (stage + 1 < stages_) {
        const std::int64_t most = std::min(layers_ - (stages_ - stage) + 1,
                                           first + kMostShares * (layers_ / stages_ + 1));
        const auto ends = std::views::iota(first + 1, most + 1);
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
    if (!fixed_ends_.empty()) return best->first;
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
  std::vector<std::int64_t> fixed_ends_;
  std::int64_t layers_;
  std::int64_t stages_;
  bool is_portable_;
};

// The layers in each of so many chunks, in the model's order. The last has the head too, so it is
// the first to go short, and then the first chunk, which has the embedding.
std::vector<std::int64_t> even_chunks(const Variant& variant, std::int64_t chunks) {
  const auto seconds = [](const Part& part) {
    return part.forward_seconds + part.backward_seconds;
  };
  const std::int64_t layers = std::ssize(variant.layers);
  const double head = seconds(variant.head) / std::max(seconds(variant.layers.back()), 1e-9);
  const double share = (static_cast<double>(layers) + head) / static_cast<double>(chunks);
  const std::int64_t last =
      std::clamp<std::int64_t>(std::llround(share - head), 1, layers / chunks);
  std::vector<std::int64_t> sizes;
  for (std::int64_t chunk = 0; chunk + 1 < chunks; ++chunk)
    sizes.push_back((layers - last + chunk) / (chunks - 1));
  sizes.push_back(last);
  return sizes;
}

// One variant's layers, as the stages hold them under one degree of interleaving.
class Arrangement {
 public:
  Arrangement(const Workload& workload, std::size_t variant, Degrees degrees,
              std::int64_t interleave)
      : variant_(variant),
        chunks_(interleave > 1 ? even_chunks(workload.variants[variant], degrees.pp * interleave)
                               : std::vector<std::int64_t>()),
        model_(workload.variants[variant], by_stage(workload.variants[variant].layers, degrees.pp),
               workload.optimizer, workload.cluster, degrees, chunks_),
        cutter_(model_, workload.variants[variant], degrees.pp, workload.is_portable, ends_) {}
  Arrangement(const Arrangement&) = delete;
  Arrangement& operator=(const Arrangement&) = delete;

  const Cutter& under(Schedule schedule) {
    model_.set_schedule(schedule);
    return cutter_;
  }

  [[nodiscard]] const StageModel& model() const { return model_; }

  [[nodiscard]] Layout assemble(Schedule schedule, Stages stages) const {
    const auto most = [&](double StageChoice::* field) {
      return std::ranges::max(stages, {}, field).*field;
    };
    // One chunk's work passes every stage, and the rest follows at the pace of the slowest.
    const double first = 1 / static_cast<double>(schedule.interleave);
    double run =
        (static_cast<double>(schedule.micro_batches) - first) * most(&StageChoice::seconds) +
        most(&StageChoice::run_seconds);
    for (const StageChoice& stage : stages) run += first * stage.seconds;
    const double seconds =
        static_cast<double>(schedule.accumulation) * run + most(&StageChoice::step_seconds);
    const double peak = most(&StageChoice::peak);
    Layout layout{variant_, schedule, std::move(stages), {}, chunks_, peak, seconds};
    for (const StageChoice& stage : layout.stages)
      layout.options.push_back(model_.ladder().options_at(stage.first, stage.end, stage.level));
    return layout;
  }

 private:
  // Puts each stage's chunks together, and notes where its layers end.
  std::vector<Part> by_stage(const std::vector<Part>& layers, std::int64_t stages) {
    if (chunks_.empty()) return layers;
    std::vector<Part> ordered;
    for (std::int64_t stage = 0; stage < stages; ++stage) {
      auto first = layers.begin();
      for (std::int64_t chunk = 0; const std::int64_t size : chunks_) {
        if (chunk++ % stages == stage) ordered.insert(ordered.end(), first, first + size);
        first += size;
      }
      ends_.push_back(std::ssize(ordered));
    }
    return ordered;
  }

  std::size_t variant_;
  std::vector<std::int64_t> chunks_;
  std::vector<std::int64_t> ends_;
  StageModel model_;
  Cutter cutter_;
};

// The ways to split a step's passes into runs of the pipeline, each with and without offloaded
// state. The schedules need a micro-batch for each stage, and the interleaved one whole rounds.
std::vector<Schedule> schedules(const Workload& workload, Degrees degrees, std::int64_t passes,
                                std::int64_t interleave) {
  std::vector<Schedule> all;
  const std::int64_t stages = degrees.pp;
  const std::int64_t most = stages == 1 ? 1 : std::min(passes, kMicroBatchesPerStage * stages);
  for (std::int64_t count = most; count >= stages; --count) {
    if (passes % count != 0 || (interleave > 1 && count % stages != 0)) continue;
    for (const bool offloads : {false, true}) {
      for (const std::int64_t zero : workload.zero_stages) {
        // With one pass in a step, ZeRO-1 is the same as ZeRO-2.
        if (zero == 1 && passes == 1 && workload.zero_stages.size() > 1) continue;
        all.push_back({count, passes / count, offloads, degrees.shard == 1 ? 3 : zero, interleave});
        // A pipeline's schedule decides what FSDP keeps, and replicas have nothing to gather.
        if (stages > 1 || degrees.shard == 1) break;
      }
    }
  }
  return all;
}

// Keeps the fastest layout that fits and, until there is one, the leanest.
class Contest {
 public:
  Contest(std::int64_t stages, double limit, double seconds_to_beat)
      : stages_(stages), limit_(limit), seconds_to_beat_(seconds_to_beat) {}

  void enter(Arrangement& arrangement, Schedule schedule) {
    const Cutter& cutter = arrangement.under(schedule);
    const Cutter::Bounds bounds = cutter.bounds();
    const double turns =
        static_cast<double>(schedule.micro_batches) +
        static_cast<double>(stages_ - 1) / static_cast<double>(schedule.interleave);
    if (static_cast<double>(schedule.accumulation) * turns * bounds.seconds >= seconds_to_beat_)
      return;
    auto stages = kUnevenGain * bounds.peak <= limit_ ? cutter.fastest(limit_) : std::nullopt;
    if (stages) {
      Layout found = arrangement.assemble(schedule, std::move(*stages));
      if (found.seconds >= seconds_to_beat_) return;
      seconds_to_beat_ = found.seconds;
      best_ = std::move(found);
    } else if (seconds_to_beat_ == kForever && (!best_ || bounds.peak < best_->peak)) {
      Layout found = arrangement.assemble(schedule, cutter.leanest());
      if (!best_ || found.peak < best_->peak) best_ = std::move(found);
    }
  }

  [[nodiscard]] const std::optional<Layout>& best() const { return best_; }

 private:
  std::int64_t stages_;
  double limit_;
  double seconds_to_beat_;
  std::optional<Layout> best_;
};

}  // namespace

std::optional<Layout> best_layout(const Workload& workload, Degrees degrees, double limit,
                                  double seconds_to_beat) {
  Contest contest(degrees.pp, limit, seconds_to_beat);
  for (std::size_t index = 0; index < workload.variants.size(); ++index) {
    const Variant& variant = workload.variants[index];
    const std::int64_t rows = degrees.dp * degrees.shard / degrees.cp * variant.rows;
    if (workload.batch % rows != 0) continue;
    for (const std::int64_t interleave : workload.interleaves) {
      if (degrees.pp * interleave > std::max<std::int64_t>(1, std::ssize(variant.layers)) ||
          (degrees.pp == 1 && interleave > 1))
        continue;
      Arrangement arrangement(workload, index, degrees, interleave);
      for (const Schedule& schedule :
           schedules(workload, degrees, workload.batch / rows, interleave))
        contest.enter(arrangement, schedule);
    }
  }
  return contest.best();
}

std::vector<double> stage_peaks(const Workload& workload, Degrees degrees, Schedule schedule,
                                const std::vector<std::vector<Relief>>& stages) {
  Arrangement arrangement(workload, 0, degrees, schedule.interleave);
  arrangement.under(schedule);
  std::vector<double> peaks;
  peaks.reserve(stages.size());
  for (StageChoice choice; const std::vector<Relief>& layers : stages) {
    choice = {choice.end, choice.end + std::ssize(layers)};
    peaks.push_back(
        arrangement.model().price(std::ssize(peaks), choice, stage_relief(layers)).peak);
  }
  return peaks;
}

}  // namespace memplan::planner
