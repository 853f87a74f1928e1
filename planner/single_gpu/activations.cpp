#include "planner/single_gpu/activations.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "planner/single_gpu/min_cut.h"

namespace memplan::planner {
namespace {

// Smaller values are never offloaded: they free too little to be worth a copy.
constexpr Bytes kSmallestOffload = 64 * kKiB;
// What the GPU loses for each op that is run again, besides the time of its kernels.
constexpr double kReplaySeconds = 4e-6;
// What the GPU loses for each copy that it waits for.
constexpr double kCopySeconds = 2e-5;
// The share of the link's rate that a copy can count on, beside kernels and on a modest host.
constexpr double kLinkShare = 0.85;
// A copy that kernels should hide is sometimes late, so this share of its time is always charged.
constexpr double kLateShare = 0.05;
// The prices of memory at which a graph is cut. Holding a byte first costs as much as half a pass
// over it in the GPU's memory, and at the last price nearly 10,000 passes.
constexpr double kLowestPriceInPasses = 0.5;
constexpr double kPriceGrowth = 1.6;
constexpr int kPriceCount = 22;
// The amounts to try offloading, as multiples of what can be copied while the next section runs.
constexpr std::array kCoverMultiples{0.0, 0.5, 1.0, 1.25, 2.0};
// Further amounts to try, as shares of all that could be offloaded.
constexpr std::array kOffloadableShares{0.5, 1.0};
// The event of something that does not happen.
constexpr std::int64_t kNever = kUnlimited;

using Keys = std::set<std::string>;

// One run of a section, and the run that follows it in the forward pass.
struct Context {
  const Step& step;
  const SectionRun& run;
  const SectionRun& next;  // itself, if it is the last

  [[nodiscard]] Hold life_of(const SurveyValue& value) const {
    return value.allocation < 0 ? Hold{} : step.timeline.life_of(value.allocation);
  }
  [[nodiscard]] std::int64_t backward_begin() const {
    return run.backward_begin < 0 ? run.end : run.backward_begin;
  }
  // The memory that keeping the value costs: none if it lives until the backward pass anyway.
  [[nodiscard]] Bytes price_of(const SurveyValue& value) const {
    return life_of(value).end < backward_begin() ? life_of(value).bytes : 0;
  }
  [[nodiscard]] double seconds_of(const SurveyOp& op) const {
    return step.timeline.kernel_seconds(op.first_kernel, op.end_kernel) + kReplaySeconds;
  }
  [[nodiscard]] double bytes_sent_per_second() const {
    return kLinkShare * step.gpu.to_host_gb_per_second * kGiga;
  }
  // How long the next run lasts. Copies to the host are hidden behind it for that long.
  [[nodiscard]] double cover_seconds() const {
    return run.is_last ? 0 : step.timeline.seconds_between(next.begin, next.end);
  }
};

// The ops to run again if holding a byte costs `seconds_per_byte`. The graph has a node for each
// value and each op. On the source's side of the cut, a value is needed in the backward pass and an
// op is run again. A needed value is held, at its price, unless its producer is run again.
Keys ops_to_recompute(const Context& context, double seconds_per_byte) {
  const SectionRun& run = context.run;
  const auto needed = [](int value) {
    return MinCut::kFirstNode + static_cast<std::size_t>(value);
  };
  const auto rerun = [&](int op) {
    return op < 0 ? MinCut::kSink
                  : MinCut::kFirstNode + run.values.size() + static_cast<std::size_t>(op);
  };
  MinCut cut(MinCut::kFirstNode + run.values.size() + run.ops.size());
  for (int i = 0; const SurveyValue& value : run.values) {
    if (value.saved) cut.connect(MinCut::kSource, needed(i), MinCut::kForbidden);
    const double holding =
        value.escapes ? 0 : static_cast<double>(context.price_of(value)) * seconds_per_byte;
    cut.connect(needed(i++), rerun(value.producer),
                value.overwritten && !value.saved ? MinCut::kForbidden : holding);
  }
  for (int i = 0; const SurveyOp& op : run.ops) {
    cut.connect(rerun(i), MinCut::kSink,
                op.recomputable ? context.seconds_of(op) : MinCut::kForbidden);
    for (const int input : op.inputs) cut.connect(rerun(i), needed(input), MinCut::kForbidden);
    // An in-place op can be run again only on a fresh copy of the value that it overwrites.
    if (op.target >= 0)
      cut.connect(rerun(i), rerun(run.values.at(static_cast<std::size_t>(op.target)).producer),
                  MinCut::kForbidden);
    ++i;
  }
  const std::vector<bool> chosen = cut.solve();
  Keys keys;
  for (int i = 0; const SurveyOp& op : run.ops) {
    if (chosen[rerun(i++)] && op.recomputable) keys.insert(op.key);
  }
  return keys;
}

// When the backward pass first needs a value, and until when it has to be held for that.
struct Need {
  std::int64_t first = kNever;
  std::int64_t until = -1;
  bool recomputed = false;
};

// Each value's need if the ops in `recompute` are run again. Adds their time to `seconds`.
std::vector<Need> needs_of(const Context& context, const Keys& recompute, double& seconds) {
  const SectionRun& run = context.run;
  std::vector<Need> needs(run.values.size());
  std::vector<std::vector<std::size_t>> outputs(run.ops.size());
  for (std::size_t i = 0; i < needs.size(); ++i) {
    const SurveyValue& value = run.values[i];
    const std::int64_t unpacked =
        value.unpacked_at < 0 ? context.backward_begin() : value.unpacked_at;
    if (value.saved) needs[i] = {unpacked, unpacked};
    if (value.producer >= 0 && !value.escapes)
      outputs.at(static_cast<std::size_t>(value.producer)).push_back(i);
  }
  for (std::size_t i = run.ops.size(); i-- > 0;) {
    std::int64_t when = kNever;
    for (const std::size_t output : outputs[i]) when = std::min(when, needs[output].first);
    if (when == kNever || !run.ops[i].recomputable || !recompute.contains(run.ops[i].key)) continue;
    seconds += context.seconds_of(run.ops[i]);
    for (const std::size_t output : outputs[i]) {
      if (needs[output].first != kNever) needs[output] = {when, needs[output].until, true};
    }
    for (const int input : run.ops[i].inputs) {
      Need& need = needs.at(static_cast<std::size_t>(input));
      need.first = std::min(need.first, when);
      // The survey's trace already holds a saved value from when it is unpacked.
      if (!run.values[static_cast<std::size_t>(input)].saved)
        need.until = std::max(need.until, when + 1);
    }
  }
  return needs;
}

// Adds what the option costs in this run of its section.
void add_run(const Context& context, SectionOption& option) {
  const SectionRun& run = context.run;
  double seconds = 0;
  const std::vector<Need> needs = needs_of(context, option.recompute, seconds);
  std::vector<Hold>& holds = option.cost.holds;
  Bytes sent = 0;
  double stall = 0;
  for (std::size_t i = 0; i < needs.size(); ++i) {
    const SurveyValue& value = run.values[i];
    const Hold life = context.life_of(value);
    const Need& need = needs[i];
    const Bytes price = context.price_of(value);
    if (need.first == kNever) continue;
    option.recomputed_bytes += (value.saved ? price : 0) - (need.recomputed ? 0 : price);
    const bool offloaded = !need.recomputed && option.offload.contains(value.key);
    const double copying = offloaded ? python::kOffload : 0;
    option.cost.load.on(Period::kForward, Lane::kPython) +=
        context.step.on_host(need.recomputed ? python::kPrepareRecompute : copying);
    option.cost.load.on(Period::kBackward, Lane::kPython) +=
        context.step.on_host(need.recomputed ? python::kRecompute : copying);
    if (need.recomputed) {
      holds.push_back({need.first, need.until, life.bytes});
    } else if (offloaded) {
      const std::int64_t fetched = context.next.backward_begin < 0
                                       ? need.first
                                       : std::min(need.first, context.next.backward_begin);
      holds.push_back({life.end, context.next.end, life.bytes});
      holds.push_back({fetched, need.until, life.bytes});
      sent += life.bytes;
      stall += kCopySeconds;
    } else {
      holds.push_back({life.end, need.until, life.bytes});
    }
  }
  Cost& cost = option.cost;
  const GpuProfile& gpu = context.step.gpu;
  const double cover = context.cover_seconds();
  const double sending =
      transfer_seconds(static_cast<double>(sent), context.bytes_sent_per_second());
  const double out = std::max(kLateShare * sending, sending - cover);
  const double in =
      std::max(0.0, transfer_seconds_at_gb(static_cast<double>(sent), gpu.to_device_gb_per_second) -
                        kBackwardPerForward * cover);
  cost.load.on(Period::kForward, Lane::kCompute) += out + stall;
  cost.load.on(Period::kBackward, Lane::kCompute) += in + seconds;
  cost.copy(Period::kForward, 0, sent, gpu);
  cost.copy(Period::kBackward, sent, 0, gpu);
  option.offloaded_bytes += sent;
  option.recompute_seconds += seconds;
  option.stall_seconds += out + in + stall;
}

// The sets of values that are worth offloading beside this recomputation. For each amount to try,
// from nothing to everything, it takes the largest values that fit in that amount.
std::set<Keys> offloads_for(const Context& context, const Keys& recompute) {
  if (!context.step.survey.may_offload) return {Keys{}};
  double unused = 0;
  const std::vector<Need> needs = needs_of(context, recompute, unused);
  std::multimap<Bytes, std::string, std::greater<>> held;
  Bytes all = 0;
  for (std::size_t i = 0; i < needs.size(); ++i) {
    const SurveyValue& value = context.run.values[i];
    const Bytes price = context.price_of(value);
    if (needs[i].first == kNever || needs[i].recomputed || price < kSmallestOffload) continue;
    held.emplace(price, value.key);
    all += price;
  }
  const double covered = context.cover_seconds() * context.bytes_sent_per_second();
  // A smaller value takes less time to cross the link than the host takes to start its copy.
  const double smallest = context.step.on_host(python::kCopy) * context.bytes_sent_per_second();
  std::vector<double> amounts;
  amounts.reserve(kCoverMultiples.size() + kOffloadableShares.size());
  for (const double multiple : kCoverMultiples) amounts.push_back(covered * multiple);
  for (const double share : kOffloadableShares) amounts.push_back(static_cast<double>(all) * share);
  std::set<Keys> offloads;
  for (double room : amounts) {
    const bool takes_all = room == static_cast<double>(all);
    Keys keys;
    for (const auto& [bytes, key] : held) {
      const bool is_worth_a_call = static_cast<double>(bytes) >= smallest || takes_all;
      if (static_cast<double>(bytes) > room || !is_worth_a_call) continue;
      room -= static_cast<double>(bytes);
      keys.insert(key);
    }
    offloads.insert(std::move(keys));
  }
  return offloads;
}

// The options come from the section's run that saves most, and are priced over all its runs.
std::vector<SectionOption> options_for(const std::vector<Context>& runs) {
  const Context& largest = *std::ranges::max_element(runs, {}, [](const Context& context) {
    Bytes saved = 0;
    for (const SurveyValue& value : context.run.values)
      saved += value.saved ? context.price_of(value) : 0;
    return saved;
  });
  std::set<Keys> recomputes{{}};
  for (int rise = 0; rise < kPriceCount; ++rise) {
    const double passes = kLowestPriceInPasses * std::pow(kPriceGrowth, rise);
    recomputes.insert(ops_to_recompute(
        largest, transfer_seconds_at_gb(passes, largest.step.gpu.memory_gb_per_second)));
  }
  std::vector<SectionOption> options;
  for (const Keys& recompute : recomputes) {
    for (const Keys& offload : offloads_for(largest, recompute)) {
      SectionOption& option = options.emplace_back();
      option.recompute = recompute;
      option.offload = offload;
      for (const Context& context : runs) add_run(context, option);
      // Micro-batches reuse the host's buffers, so only the runs before the first backward pass
      // count.
      const auto passes = std::ranges::count_if(
          runs, [&](const Context& c) { return c.run.begin < runs.front().backward_begin(); });
      option.cost.host_bytes =
          option.offloaded_bytes * std::max<std::int64_t>(passes, 1) / std::ssize(runs);
    }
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
        {step, all[i], all[all[i].is_last || i + 1 == all.size() ? i : i + 1]});
  }
  std::vector<SectionOptions> sections;
  sections.reserve(names.size());
  for (const std::string& name : names) sections.push_back({name, options_for(runs[name])});
  return sections;
}

}  // namespace memplan::planner
