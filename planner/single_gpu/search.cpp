#include "planner/single_gpu/search.h"

#include <algorithm>
#include <future>
#include <utility>

#include "core/errors.h"

namespace memplan::planner {
namespace {

constexpr std::size_t kMostCuts = 400;

std::vector<Hold> all_holds(const Timeline& timeline) {
  std::vector<Hold> holds(timeline.trace().allocations.size());
  for (std::size_t id = 0; id < holds.size(); ++id)
    holds[id] = timeline.life_of(static_cast<std::int64_t>(id));
  return holds;
}

Step heaviest_step(const Timeline& timeline, const Survey& survey, const GpuProfile& gpu) {
  const std::vector<std::int64_t>& bounds = timeline.step_bounds();
  if (bounds.size() < 2)
    throw Unsupported("no training step was seen, so there is nothing to plan");
  std::vector<Hold> holds = all_holds(timeline);
  for (const SectionRun& run : survey.runs) {
    for (const SurveyValue& value : run.values) {
      if (!value.saved || value.allocation < 0) continue;
      const Hold life = timeline.life_of(value.allocation);
      holds.push_back({life.end, value.unpacked_at, life.bytes});
    }
  }
  // The first step also builds the model, and has no optimizer state yet.
  const std::vector<double> peaks = Profile(bounds, holds).peaks();
  const auto index = static_cast<std::size_t>(
      std::max_element(peaks.begin() + (peaks.size() > 1 ? 1 : 0), peaks.end()) - peaks.begin());
  Step step{timeline, survey, gpu, bounds[index], bounds[index + 1], bounds[index + 1] - 1};
  const Trace& trace = timeline.trace();
  for (std::int64_t op = timeline.kernel_at(step.end); op-- > timeline.kernel_at(step.begin);) {
    const Op& kernel = trace.ops[static_cast<std::size_t>(op)];
    if (trace.sites[kernel.site].phase != Phase::kOptimizer) break;
    step.update_begin = static_cast<std::int64_t>(kernel.event);
  }
  return step;
}

std::vector<std::int64_t> cuts_of(const Step& step) {
  std::vector<std::int64_t> inner;
  for (const SectionRun& run : step.survey.runs) {
    for (const std::int64_t event : {run.begin, run.end, run.backward_begin}) {
      if (step.contains(event)) inner.push_back(event);
    }
  }
  for (const SurveyParameter& parameter : step.survey.parameters) {
    for (const auto& [event, allocation] : parameter.gradients) {
      if (step.contains(event) && parameter.bytes > 256 * kMiB) inner.push_back(event);
    }
  }
  std::ranges::sort(inner);
  inner.erase(std::unique(inner.begin(), inner.end()), inner.end());
  std::vector<std::int64_t> cuts{step.begin, step.update_begin, step.end};
  for (std::size_t i = 0; i < inner.size(); i += 1 + inner.size() / kMostCuts)
    cuts.push_back(inner[i]);
  return cuts;
}

Load period_seconds(const Step& step, bool with_update) {
  const Timeline& timeline = step.timeline;
  Load load;
  const auto add = [&](Period period, std::int64_t begin, std::int64_t end, double sign) {
    load.on(period, Lane::kCompute) += sign * timeline.device_seconds(begin, end);
    load.on(period, Lane::kPython) += sign * timeline.host_seconds(begin, end);
  };
  add(Period::kBackward, step.begin, step.update_begin, +1);
  for (const SectionRun& run : step.survey.runs) {
    if (!step.contains(run.begin)) continue;
    add(Period::kForward, run.begin, run.end, +1);
    add(Period::kBackward, run.begin, run.end, -1);
  }
  if (with_update) add(Period::kUpdate, step.update_begin, step.end, +1);
  return load;
}

// The executor follows the forward pass op by op as soon as any activation is not simply kept.
Choices with_following(Choices choices, const Step& step) {
  for (const SectionRun& run : step.survey.runs) {
    if (!step.contains(run.begin)) continue;
    const auto saved = static_cast<double>(std::ranges::count_if(run.values, &SurveyValue::saved));
    choices.fixed.on(Period::kForward, Lane::kPython) += step.on_host(
        python::kFollowOp * static_cast<double>(run.ops.size()) + python::kSave * saved);
    choices.fixed.on(Period::kBackward, Lane::kPython) += step.on_host(python::kUnpack * saved);
  }
  return choices;
}

// The more a plan leans on overlapping copies, the more the model flatters it, so it has to win by
// more.
double with_risk(const Solution& solution) {
  if (!solution.mode) return solution.seconds;
  return solution.seconds *
         (1.002 + (solution.mode->streams ? 0.05 : 0) + (solution.mode->slots > 0 ? 0.02 : 0));
}

Choices with_capacities(Choices choices, Bytes budget, Bytes host_budget) {
  choices.capacities.assign(choices.fixed.bytes.size(),
                            static_cast<double>(std::max<Bytes>(budget, 1)));
  choices.capacities.back() = static_cast<double>(std::max<Bytes>(host_budget, 1));
  return choices;
}

}  // namespace

Search::Search(const Trace& trace, const Survey& survey, const GpuProfile& gpu, bool exact)
    : timeline_(trace, host_slowness(gpu)),
      step_(heaviest_step(timeline_, survey, gpu)),
      habits_(habits_of(step_)),
      sections_(activation_options(step_)) {
  add_variants(std::nullopt);
  if (survey.parameters.empty() || !survey.updates_separately) return;
  packing_ = pack(step_);
  StateMode mode{.in_backward = habits_.leaves_gradients_alone,
                 .fused = survey.is_fused || (survey.can_fuse && !exact),
                 .cpu_updates = !exact && habits_.leaves_weights_alone};
  for (const auto& [streams, slots] : {std::pair(false, 0), {true, 0}, {true, 4}, {true, 2}}) {
    mode.streams = streams;
    mode.slots = slots;
    add_variants(mode);
  }
}

void Search::add_variants(std::optional<StateMode> mode) {
  Variant variant{mode, {}, {}};
  std::vector<Hold> holds = mode ? holds_besides_state(step_, packing_) : all_holds(timeline_);
  if (mode) std::ranges::copy(shared_cost(step_, packing_, *mode).holds, std::back_inserter(holds));
  const Profile profile(cuts_of(step_), holds);
  Choices& choices = variant.choices;
  choices.fixed = period_seconds(step_, !mode);
  // With two slots, a load cannot start until the last chunk's work is over.
  if (mode && mode->slots == 2)
    choices.fixed.on(Period::kUpdate, Lane::kCompute) += 0.1 * choices.fixed.step_seconds();
  choices.fixed.bytes = profile.peaks();
  choices.fixed.bytes.push_back(0);
  const auto add_group = [&](const auto& options) {
    std::vector<Load>& group = choices.groups.emplace_back();
    for (const auto& option : options) {
      group.push_back({option.cost.load.seconds, profile.rise(option.cost.holds)});
      group.back().bytes.push_back(static_cast<double>(option.cost.host_bytes));
    }
  };
  for (const SectionOptions& section : sections_) add_group(section.options);
  for (std::size_t chunk = 0; mode && chunk < packing_.chunks.size(); ++chunk) {
    add_group(variant.chunks.emplace_back(chunk_options(step_, packing_, chunk, *mode, habits_)));
  }
  Variant& keeping = variants_.emplace_back(variant);
  for (std::size_t i = 0; i < sections_.size(); ++i) keeping.choices.groups[i].resize(1);
  choices = with_following(std::move(choices), step_);
  variants_.push_back(std::move(variant));
}

Solution Search::describe(const Variant& variant, const Picks& picks) const {
  const Load load = total(variant.choices, picks);
  Picks kept = picks;
  Solution solution{
      .sections{},
      .mode = variant.mode,
      .chunks{},
      .peak = static_cast<Bytes>(*std::max_element(load.bytes.begin(), load.bytes.end() - 1)),
      .host_bytes = static_cast<Bytes>(load.bytes.back()),
      .seconds = load.step_seconds()};
  for (std::size_t i = 0; i < sections_.size(); ++i) {
    solution.sections.emplace_back(sections_[i].name,
                                   sections_[i].options[std::exchange(kept[i], 0)]);
  }
  for (std::size_t i = 0; i < variant.chunks.size(); ++i)
    solution.chunks.push_back(variant.chunks[i][picks[sections_.size() + i]]);
  solution.waits_for_host = load.bottleneck(Period::kForward) == Lane::kPython ||
                            load.bottleneck(Period::kBackward) == Lane::kPython;
  solution.seconds_with_state_alone = total(variant.choices, kept).step_seconds();
  return solution;
}

Solution Search::untouched() const { return describe(variants_.front(), Picks(sections_.size())); }

std::optional<Solution> Search::fastest(Bytes budget, Bytes host_budget, int effort) const {
  std::vector<std::future<std::optional<Picks>>> running;
  running.reserve(variants_.size());
  for (const Variant& variant : variants_) {
    running.push_back(std::async([=, &variant] {
      return planner::fastest(with_capacities(variant.choices, budget, host_budget), effort);
    }));
  }
  std::optional<Solution> best;
  for (std::size_t i = 0; i < running.size(); ++i) {
    const std::optional<Picks> picks = running[i].get();
    if (!picks) continue;
    Solution solution = describe(variants_[i], *picks);
    if (!best || with_risk(solution) < with_risk(*best)) best = std::move(solution);
  }
  return best;
}

Solution Search::leanest(Bytes host_budget) const {
  Solution best = untouched();
  for (const Variant& variant : variants_) {
    // The two budgets compete, so this closes in on the least that also suits the host.
    for (Bytes low = 0, high = best.peak; high - low > best.peak / 200;) {
      const Bytes budget = low == 0 ? high - 1 - best.peak / 200 : (low + high) / 2;
      Solution solution = describe(
          variant, planner::leanest(with_capacities(variant.choices, budget, host_budget)));
      if (solution.peak > budget || solution.host_bytes > host_budget) {
        low = budget;
        continue;
      }
      best = std::move(solution);
      high = best.peak;
      low = std::max<Bytes>(low, 1);
    }
  }
  return best;
}

}  // namespace memplan::planner
