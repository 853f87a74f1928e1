#include "planner/single_gpu/activations.h"

#include <algorithm>
#include <map>

namespace memplan::planner {
namespace {

// One run of a section, and the run that follows it in the forward pass.
struct Context {
  const Step& step;
  const Packing& packing;
  const SectionRun& run;
  const SectionRun& next;  // itself, if it is the last
  RunPrices prices;
};

Context context_of(const Step& step, const Packing& packing, const SectionRun& run,
                   const SectionRun& next) {
  Context context{step, packing, run, next, prices_of(run, step.timeline)};
  if (!run.is_last) {
    context.prices.cover_seconds = std::max(step.timeline.device_seconds(next.begin, next.end),
                                            step.timeline.host_seconds(next.begin, next.end));
  }
  return context;
}

// The host's time to launch a kernel again.
double relaunch_seconds(const Step& step, std::int64_t kernel) {
  return python::kReplayShare * step.timeline.launch_seconds(kernel, kernel + 1);
}

std::vector<Rerun> reruns_of(const Context& context, const ChoiceEffect& effect) {
  const Timeline& timeline = context.step.timeline;
  std::vector<Rerun> reruns;
  for (const std::size_t index : effect.replayed) {
    const SurveyOp& op = context.run.ops[index];
    for (std::int64_t kernel = op.first_kernel; kernel < op.end_kernel; ++kernel) {
      for (const AllocationId id :
           operands_of(timeline.trace(), static_cast<std::size_t>(kernel))) {
        const auto chunk = context.packing.pageable_chunk_of.find(id);
        if (chunk != context.packing.pageable_chunk_of.end()) reruns.push_back({chunk->second, {}});
      }
      if (reruns.empty()) reruns.emplace_back();
      reruns.back().kernels.launch(relaunch_seconds(context.step, kernel),
                                   timeline.kernel_seconds(kernel, kernel + 1));
    }
  }
  return reruns;
}

// Adds what the option costs in this run of its section.
void add_run(const Context& context, SectionOption& option) {
  const auto& [step, packing, run, next, prices] = context;
  const ChoiceEffect effect = effect_of(option, run, prices, step.gpu);
  Cost& cost = option.cost;
  for (std::size_t i = 0; i < effect.needs.size(); ++i) {
    const Need& need = effect.needs[i];
    const std::int64_t allocation = run.values[i].allocation;
    if (!need.arises() || allocation < 0) continue;
    const Hold life = step.timeline.life_of(allocation);
    if (need.is_recomputed) {
      cost.holds.push_back({need.first, need.until, life.bytes});
    } else if (need.is_offloaded) {
      const std::int64_t fetched =
          next.backward_begin < 0 ? need.first : std::min(need.first, next.backward_begin);
      cost.holds.push_back({life.end, next.end, life.bytes});
      cost.holds.push_back({fetched, need.until, life.bytes});
    } else {
      cost.holds.push_back({life.end, need.until, life.bytes});
    }
  }
  const RunWork& work =
      option.runs.emplace_back(effect.offloaded_bytes, effect.host, reruns_of(context, effect));
  for (const Rerun& rerun : work.reruns)
    cost.load.on(Period::kBackward, Lane::kPython) += rerun.kernels.host_seconds();
  cost.load.on(Period::kForward, Lane::kPython) += effect.host.forward;
  cost.load.on(Period::kBackward, Lane::kPython) += effect.host.backward;
  cost.load.on(Period::kForward, Lane::kCompute) += effect.stall.forward;
  cost.load.on(Period::kBackward, Lane::kCompute) +=
      effect.stall.backward + effect.recompute_seconds;
  cost.copy(Period::kForward, 0, effect.offloaded_bytes, step.gpu);
  cost.copy(Period::kBackward, effect.offloaded_bytes, 0, step.gpu);
  option.recomputed_bytes += effect.recomputed_bytes;
  option.offloaded_bytes += effect.offloaded_bytes;
  option.recompute_seconds += effect.recompute_seconds;
  option.stall_seconds += effect.stall.forward + effect.stall.backward;
}

SectionOption priced(SectionChoice choice, const std::vector<Context>& runs) {
  SectionOption option{std::move(choice)};
  for (const Context& context : runs) add_run(context, option);
  // Micro-batches reuse the host's buffers, so only the runs before the first backward pass count.
  const SectionRun& first = runs.front().run;
  const auto passes = std::ranges::count_if(runs, [&](const Context& context) {
    return context.run.begin < std::max(first.end, first.backward_begin);
  });
  option.cost.host_bytes =
      option.offloaded_bytes * std::max<std::int64_t>(passes, 1) / std::ssize(runs);
  return option;
}

// The options come from the section's run that saves most, and are priced over all its runs.
std::vector<SectionOption> options_for(const std::vector<Context>& runs) {
  const Context& largest = *std::ranges::max_element(runs, {}, [](const Context& context) {
    Bytes saved = 0;
    for (std::size_t i = 0; i < context.run.values.size(); ++i)
      saved += context.run.values[i].saved ? context.prices.bytes[i] : 0;
    return saved;
  });
  const Step& step = largest.step;
  std::vector<SectionOption> options;
  for (SectionChoice& choice :
       choices_for(largest.run, largest.prices, step.gpu, step.survey.may_offload))
    options.push_back(priced(std::move(choice), runs));
  return options;
}

// The runs of each section of the step, in the order in which the sections first run.
std::vector<std::vector<Context>> runs_by_section(const Step& step, const Packing& packing) {
  std::vector<std::vector<Context>> sections;
  std::map<std::string, std::size_t> numbers;
  const std::vector<SectionRun>& all = step.survey.runs;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (!step.contains(all[i].begin)) continue;
    const auto [entry, is_new] = numbers.try_emplace(all[i].name, sections.size());
    if (is_new) sections.emplace_back();
    sections[entry->second].push_back(
        context_of(step, packing, all[i], all[all[i].is_last || i + 1 == all.size() ? i : i + 1]));
  }
  return sections;
}

}  // namespace

std::vector<SectionOptions> activation_options(const Step& step, const Packing& packing) {
  std::vector<SectionOptions> sections;
  for (const std::vector<Context>& runs : runs_by_section(step, packing))
    sections.push_back({runs.front().run.name, options_for(runs)});
  return sections;
}

std::vector<SectionOptions> priced_choices(const Step& step, const Packing& packing,
                                           const std::map<std::string, SectionChoice>& choices) {
  std::vector<SectionOptions> sections;
  for (const std::vector<Context>& runs : runs_by_section(step, packing)) {
    const auto found = choices.find(runs.front().run.name);
    sections.push_back({runs.front().run.name,
                        {priced(found == choices.end() ? SectionChoice{} : found->second, runs)}});
  }
  return sections;
}

}  // namespace memplan::planner
