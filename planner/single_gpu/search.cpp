#include "planner/single_gpu/search.h"

#include <algorithm>
#include <future>
#include <utility>

#include "planner/single_gpu/live_bytes.h"

namespace memplan::planner {
namespace {

// A step is cut into about this many intervals at most, since every move of the search visits all.
constexpr std::size_t kMostCuts = 400;
// A larger gradient moves the peak so much that an interval starts where it is complete.
constexpr Bytes kLargeGradient = 256 * kMiB;
// The numbers of slots to try. More load weights further ahead, and fewer save memory.
constexpr int kAmpleSlots = 4;
constexpr int kFewestSlots = 2;
// Hosts differ more in their copies than GPUs do in their kernels, so a plan that relies on copies
// must win by a margin. This factor is for taking over the model's state at all.
constexpr double kManagedStateRisk = 1.002;
// This is added where gradients or optimizer state may live on the host.
constexpr double kStreamingRisk = 0.02;
// And this where weights may live there too, since kernels wait for each of their loads.
constexpr double kPagingRisk = 0.02;
// And this where the CPU may update chunks, which also changes their rounding.
constexpr double kCpuUpdateRisk = 0.02;
// A rehearsal takes longer to time than the lanes, so it gets one move for this many of theirs.
constexpr int kMovesPerRefiningMove = 5;
// The lanes guess at the waits for offloaded activations, and may be too high by this factor.
constexpr double kLaneSlack = 1.02;
// The host is said to limit a step if the GPU waits for it during this share of the time.
constexpr double kHostBoundShare = 0.1;
// The leanest peak is narrowed down to one part in this many.
constexpr Bytes kLeanestResolution = 200;

// The events that cut the step into intervals: the bounds of the sections' runs, the starts of
// their backward passes, and the large gradients.
std::vector<std::int64_t> cuts_of(const Step& step) {
  std::vector<std::int64_t> inner;
  for (const SectionRun& run : step.survey.runs) {
    for (const std::int64_t event : {run.begin, run.end, run.backward_begin}) {
      if (step.contains(event)) inner.push_back(event);
    }
  }
  for (const SurveyParameter& parameter : step.survey.parameters) {
    for (const auto& [event, allocation] : parameter.gradients) {
      if (step.contains(event) && parameter.bytes > kLargeGradient) inner.push_back(event);
    }
  }
  std::ranges::sort(inner);
  inner.erase(std::unique(inner.begin(), inner.end()), inner.end());
  std::vector<std::int64_t> cuts{step.begin, step.update_begin, step.end};
  for (std::size_t i = 0; i < inner.size(); i += 1 + inner.size() / kMostCuts)
    cuts.push_back(inner[i]);
  return cuts;
}

// The trace's own time in each period. All before the update that is in no section is backward.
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

Choices with_following(Choices choices, const Step& step) {
  for (const SectionRun& run : step.survey.runs) {
    if (!step.contains(run.begin)) continue;
    const PassSeconds following = following_seconds(run, step.gpu);
    choices.fixed.on(Period::kForward, Lane::kPython) += following.forward;
    choices.fixed.on(Period::kBackward, Lane::kPython) += following.backward;
  }
  return choices;
}

// The factor on a mode's times when they are compared with another mode's.
double risk_of(const std::optional<StateMode>& mode) {
  if (!mode) return 1;
  return kManagedStateRisk + (mode->streams ? kStreamingRisk : 0) +
         (mode->slots > 0 ? kPagingRisk : 0) + (mode->cpu_updates ? kCpuUpdateRisk : 0);
}

bool manages_state(const Survey& survey) {
  return !survey.parameters.empty() && survey.updates_separately;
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
      fine_packing_(manages_state(survey) ? pack(step_) : Packing{}),
      coarse_packing_(manages_state(survey) ? pack(step_, kFewChunks) : Packing{}),
      sections_(activation_options(step_, fine_packing_)) {
  add_variants(std::nullopt, fine_packing_);
  if (!manages_state(survey)) return;
  StateMode mode{.in_backward = habits_.leaves_gradients_alone,
                 .fused = survey.is_fused || (survey.can_fuse && !exact),
                 .moves_gradients = survey.may_move_gradients};
  const auto add_modes = [&](std::initializer_list<int> slot_counts) {
    for (const int slots : slot_counts) {
      mode.slots = slots;
      add_variants(mode, fine_packing_);
      if (slots == 0 && coarse_packing_.chunks.size() < fine_packing_.chunks.size())
        add_variants(mode, coarse_packing_);
    }
  };
  add_modes({0});
  mode.streams = survey.may_stream_state;
  add_modes({0, kAmpleSlots, kFewestSlots});
  mode.cpu_updates = mode.streams && mode.moves_gradients && !exact && survey.may_update_on_cpu &&
                     habits_.leaves_weights_alone;
  if (mode.cpu_updates) add_modes({0, kAmpleSlots, kFewestSlots});
}

void Search::add_variants(std::optional<StateMode> mode, const Packing& packing) {
  Variant variant{mode, &packing, {}, {}, Rehearsal(step_, sections_, packing, habits_, mode)};
  std::vector<Hold> holds = mode ? holds_besides_state(step_, packing) : all_holds(timeline_);
  if (mode) std::ranges::copy(shared_cost(step_, packing, *mode).holds, std::back_inserter(holds));
  const LiveBytes live(cuts_of(step_), holds);
  Choices& choices = variant.choices;
  choices.fixed = period_seconds(step_, !mode);
  choices.fixed.bytes = live.peaks();
  choices.fixed.bytes.push_back(0);
  const auto add_group = [&](const auto& options) {
    std::vector<Load>& group = choices.groups.emplace_back();
    for (const auto& option : options) {
      group.push_back({option.cost.load.seconds, live.rise(option.cost.holds)});
      group.back().bytes.push_back(static_cast<double>(option.cost.host_bytes));
    }
  };
  for (const SectionOptions& section : sections_) add_group(section.options);
  for (std::size_t chunk = 0; mode && chunk < packing.chunks.size(); ++chunk) {
    add_group(variant.chunks.emplace_back(chunk_options(step_, packing, chunk, *mode, habits_)));
  }
  Variant& keeping = variants_.emplace_back(variant);
  for (std::size_t i = 0; i < sections_.size(); ++i) keeping.choices.groups[i].resize(1);
  choices = with_following(std::move(choices), step_);
  variants_.push_back(std::move(variant));
}

Timing Search::time_of(const Variant& variant, const Picks& picks) const {
  std::vector<const SectionOption*> sections(sections_.size());
  std::vector<const ChunkOption*> chunks(variant.chunks.size());
  for (std::size_t i = 0; i < sections.size(); ++i) sections[i] = &sections_[i].options[picks[i]];
  for (std::size_t i = 0; i < chunks.size(); ++i)
    chunks[i] = &variant.chunks[i][picks[sections.size() + i]];
  return variant.rehearsal.time(sections, chunks);
}

Solution Search::describe(const Variant& variant, const Picks& picks) const {
  const Load load = total(variant.choices, picks);
  const Timing timing = time_of(variant, picks);
  Picks kept = picks;
  Solution solution{
      .sections{},
      .mode = variant.mode,
      .packing = variant.packing,
      .chunks{},
      .peak = static_cast<Bytes>(*std::max_element(load.bytes.begin(), load.bytes.end() - 1)),
      .host_bytes = static_cast<Bytes>(load.bytes.back()),
      .seconds = timing.seconds,
      .waits_for_host = timing.waiting_for_host > kHostBoundShare * timing.seconds,
      .may_wait_for_host = timing.on_busy_host() > (1 + kHostBoundShare) * timing.seconds};
  for (std::size_t i = 0; i < sections_.size(); ++i) {
    solution.sections.emplace_back(sections_[i].name,
                                   sections_[i].options[std::exchange(kept[i], 0)]);
  }
  for (std::size_t i = 0; i < variant.chunks.size(); ++i)
    solution.chunks.push_back(variant.chunks[i][picks[sections_.size() + i]]);
  solution.seconds_with_state_alone = time_of(variant, kept).seconds;
  return solution;
}

Solution Search::untouched() const { return describe(variants_.front(), Picks(sections_.size())); }

std::optional<Solution> Search::fastest(Bytes budget, Bytes host_budget, int effort) const {
  struct Candidate {
    const Variant* variant;
    Choices choices;
    std::optional<Picks> picks;
  };
  std::vector<Candidate> candidates;
  candidates.reserve(variants_.size());
  for (const Variant& variant : variants_)
    candidates.emplace_back(&variant, with_capacities(variant.choices, budget, host_budget));
  const auto for_all_at_once = [&](const auto& work) {
    std::vector<std::future<void>> running;
    running.reserve(candidates.size());
    for (Candidate& each : candidates) running.push_back(std::async(work, std::ref(each)));
    for (auto& each : running) each.get();
  };
  const auto ranked_seconds = [&](const Candidate& each) {
    return risk_of(each.variant->mode) * time_of(*each.variant, *each.picks).cautious_seconds();
  };

  for_all_at_once([&](Candidate& each) { each.picks = planner::fastest(each.choices, effort); });
  std::erase_if(candidates, [](const Candidate& each) { return !each.picks; });
  if (candidates.empty()) return std::nullopt;
  // Waits only add to the lanes' time, so a variant that is slower even by those cannot win.
  const double to_beat = ranked_seconds(*std::ranges::min_element(candidates, {}, ranked_seconds));
  for_all_at_once([&](Candidate& each) {
    const double by_lanes = total(each.choices, *each.picks).step_seconds();
    if (risk_of(each.variant->mode) * by_lanes > kLaneSlack * to_beat) return;
    const auto time = [&](const Picks& picks) {
      return time_of(*each.variant, picks).cautious_seconds();
    };
    each.picks = refined(each.choices, *each.picks, time, effort / kMovesPerRefiningMove);
  });
  const Candidate& best = *std::ranges::min_element(candidates, {}, ranked_seconds);
  return describe(*best.variant, *best.picks);
}

Solution Search::leanest(Bytes host_budget) const {
  Solution best = untouched();
  for (const Variant& variant : variants_) {
    // Saving the GPU's memory takes the host's, so bisect for the lowest peak that fits the host.
    // The first try is just under the best so far, which rules out most variants at once.
    for (Bytes low = 0, high = best.peak; high - low > best.peak / kLeanestResolution;) {
      const Bytes budget = low == 0 ? high - 1 - best.peak / kLeanestResolution : (low + high) / 2;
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
