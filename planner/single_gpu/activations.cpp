#include "planner/single_gpu/activations.h"

#include <algorithm>
#include <map>

namespace memplan::planner {
namespace {

// One run of a section, and the run that follows it in the forward pass.
struct Context {
  const Step& step;
  const SectionRun& run;
  const SectionRun& next;  // itself, if it is the last
  RunPrices prices;
};

Context context_of(const Step& step, const SectionRun& run, const SectionRun& next) {
  Context context{step, run, next, prices_of(run, step.timeline)};
  if (!run.is_last)
    context.prices.cover_seconds = step.timeline.seconds_between(next.begin, next.end);
  return context;
}

// Adds what the option costs in this run of its section.
void add_run(const Context& context, SectionOption& option) {
  const auto& [step, run, next, prices] = context;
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

// The options come from the section's run that saves most, and are priced over all its runs.
std::vector<SectionOption> options_for(const std::vector<Context>& runs) {
  const Context& largest = *std::ranges::max_element(runs, {}, [](const Context& context) {
    Bytes saved = 0;
    for (std::size_t i = 0; i < context.run.values.size(); ++i)
      saved += context.run.values[i].saved ? context.prices.bytes[i] : 0;
    return saved;
  });
  // Micro-batches reuse the host's buffers, so only the runs before the first backward pass count.
  const SectionRun& first = runs.front().run;
  const auto passes = std::ranges::count_if(runs, [&](const Context& context) {
    return context.run.begin < std::max(first.end, first.backward_begin);
  });
  const Step& step = largest.step;
  std::vector<SectionOption> options;
  for (SectionChoice& choice :
       choices_for(largest.run, largest.prices, step.gpu, step.survey.may_offload)) {
    SectionOption& option = options.emplace_back(SectionOption{std::move(choice)});
    for (const Context& context : runs) add_run(context, option);
    option.cost.host_bytes =
        option.offloaded_bytes * std::max<std::int64_t>(passes, 1) / std::ssize(runs);
  }
  return options;
}

}  // namespace

std::vector<SectionOptions> activation_options(const Step& step) {
  std::vector<std::string> names;
  std::map<std::string, std::vector<Context>> runs;
  const std::vector<SectionRun>& all = step.survey.runs;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (!step.contains(all[i].begin)) continue;
    if (!runs.contains(all[i].name)) names.push_back(all[i].name);
    runs[all[i].name].push_back(
        context_of(step, all[i], all[all[i].is_last || i + 1 == all.size() ? i : i + 1]));
  }
  std::vector<SectionOptions> sections;
  sections.reserve(names.size());
  for (const std::string& name : names) sections.push_back({name, options_for(runs[name])});
  return sections;
}

}  // namespace memplan::planner
