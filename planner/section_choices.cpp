#include "planner/section_choices.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "planner/executor_time.h"
#include "planner/min_cut.h"
#include "planner/transfer_time.h"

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

std::int64_t backward_begin_of(const SectionRun& run) {
  return run.backward_begin < 0 ? run.end : run.backward_begin;
}

double bytes_sent_per_second(const GpuProfile& gpu) {
  return kLinkShare * gpu.to_host_gb_per_second * kGiga;
}

// The ops to run again if holding a byte costs `seconds_per_byte`. The graph has a node for each
// value and each op. On the source's side of the cut, a value is needed in the backward pass and an
// op is run again. A needed value is held, at its price, unless its producer is run again.
Keys ops_to_recompute(const SectionRun& run, const RunPrices& prices, double seconds_per_byte) {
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
        value.escapes
            ? 0
            : static_cast<double>(prices.bytes.at(static_cast<std::size_t>(i))) * seconds_per_byte;
    cut.connect(needed(i++), rerun(value.producer),
                value.overwritten && !value.saved ? MinCut::kForbidden : holding);
  }
  for (int i = 0; const SurveyOp& op : run.ops) {
    cut.connect(rerun(i), MinCut::kSink,
                op.recomputable ? prices.seconds.at(static_cast<std::size_t>(i)) + kReplaySeconds
                                : MinCut::kForbidden);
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

// Each value's need if the ops in `recompute` are run again. Lists those that do in `replayed`.
std::vector<Need> needs_of(const SectionRun& run, const Keys& recompute,
                           std::vector<std::size_t>& replayed) {
  std::vector<Need> needs(run.values.size());
  std::vector<std::vector<std::size_t>> outputs(run.ops.size());
  for (std::size_t i = 0; i < needs.size(); ++i) {
    const SurveyValue& value = run.values[i];
    const std::int64_t unpacked =
        value.unpacked_at < 0 ? backward_begin_of(run) : value.unpacked_at;
    if (value.saved) needs[i] = {unpacked, unpacked};
    if (value.producer >= 0 && !value.escapes)
      outputs.at(static_cast<std::size_t>(value.producer)).push_back(i);
  }
  for (std::size_t i = run.ops.size(); i-- > 0;) {
    std::int64_t when = kUnlimited;
    for (const std::size_t output : outputs[i]) when = std::min(when, needs[output].first);
    if (when == kUnlimited || !run.ops[i].recomputable || !recompute.contains(run.ops[i].key))
      continue;
    replayed.push_back(i);
    for (const std::size_t output : outputs[i]) {
      if (needs[output].arises()) needs[output] = {when, needs[output].until, true};
    }
    for (const int input : run.ops[i].inputs) {
      Need& need = needs.at(static_cast<std::size_t>(input));
      need.first = std::min(need.first, when);
      // The survey's trace already holds a saved value from when it is unpacked.
      if (!run.values[static_cast<std::size_t>(input)].saved)
        need.until = std::max(need.until, when + 1);
    }
  }
  std::ranges::reverse(replayed);
  return needs;
}

// The sets of values that are worth offloading beside this recomputation. For each amount to try,
// from nothing to everything, it takes the largest values that fit in that amount.
std::set<Keys> offloads_for(const SectionRun& run, const RunPrices& prices, const GpuProfile& gpu,
                            const Keys& recompute) {
  std::vector<std::size_t> unused;
  const std::vector<Need> needs = needs_of(run, recompute, unused);
  std::multimap<Bytes, std::string, std::greater<>> held;
  Bytes all = 0;
  for (std::size_t i = 0; i < needs.size(); ++i) {
    const Bytes price = prices.bytes.at(i);
    if (!needs[i].arises() || needs[i].is_recomputed || price < kSmallestOffload) continue;
    held.emplace(price, run.values[i].key);
    all += price;
  }
  const double covered = prices.cover_seconds * bytes_sent_per_second(gpu);
  // A smaller value takes less time to cross the link than the host takes to start its copy.
  const double smallest = python::kCopy * host_slowness(gpu) * bytes_sent_per_second(gpu);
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

}  // namespace

RunPrices prices_of(const SectionRun& run, const Timeline& timeline) {
  RunPrices prices;
  for (const SurveyValue& value : run.values) {
    const Hold life = value.allocation < 0 ? Hold{} : timeline.life_of(value.allocation);
    prices.bytes.push_back(life.end < backward_begin_of(run) ? life.bytes : 0);
  }
  for (const SurveyOp& op : run.ops)
    prices.seconds.push_back(timeline.kernel_seconds(op.first_kernel, op.end_kernel));
  return prices;
}

std::vector<SectionChoice> choices_for(const SectionRun& run, const RunPrices& prices,
                                       const GpuProfile& gpu, bool may_offload) {
  std::set<Keys> recomputes{{}};
  for (int rise = 0; rise < kPriceCount; ++rise) {
    const double passes = kLowestPriceInPasses * std::pow(kPriceGrowth, rise);
    recomputes.insert(
        ops_to_recompute(run, prices, transfer_seconds_at_gb(passes, gpu.memory_gb_per_second)));
  }
  std::vector<SectionChoice> choices;
  for (const Keys& recompute : recomputes) {
    for (const Keys& offload :
         may_offload ? offloads_for(run, prices, gpu, recompute) : std::set<Keys>{Keys{}})
      choices.push_back({recompute, offload});
  }
  return choices;
}

PassSeconds following_seconds(const SectionRun& run, const GpuProfile& gpu) {
  const auto saved = static_cast<double>(std::ranges::count_if(run.values, &SurveyValue::saved));
  const auto ops = static_cast<double>(run.ops.size());
  return {(python::kFollowOp * ops + python::kSave * saved) * host_slowness(gpu),
          python::kUnpack * saved * host_slowness(gpu)};
}

ChoiceEffect effect_of(const SectionChoice& choice, const SectionRun& run, const RunPrices& prices,
                       const GpuProfile& gpu) {
  ChoiceEffect effect;
  effect.needs = needs_of(run, choice.recompute, effect.replayed);
  for (const std::size_t op : effect.replayed)
    effect.recompute_seconds += prices.seconds.at(op) + kReplaySeconds;
  const double slowness = host_slowness(gpu);
  for (std::size_t i = 0; i < effect.needs.size(); ++i) {
    Need& need = effect.needs[i];
    if (!need.arises()) continue;
    const Bytes price = prices.bytes.at(i);
    effect.recomputed_bytes += (run.values[i].saved ? price : 0) - (need.is_recomputed ? 0 : price);
    need.is_offloaded = !need.is_recomputed && choice.offload.contains(run.values[i].key);
    if (need.is_recomputed) {
      effect.host.forward += python::kPrepareRecompute * slowness;
      effect.host.backward += python::kRecompute * slowness;
    } else if (need.is_offloaded) {
      effect.host.forward += python::kOffload * slowness;
      effect.host.backward += python::kOffload * slowness;
      effect.offloaded_bytes += price;
      effect.stall.forward += kCopySeconds;
    }
  }
  const auto sent = static_cast<double>(effect.offloaded_bytes);
  const double sending = transfer_seconds(sent, bytes_sent_per_second(gpu));
  effect.stall.forward += std::max(kLateShare * sending, sending - prices.cover_seconds);
  effect.stall.backward = std::max(0.0, transfer_seconds_at_gb(sent, gpu.to_device_gb_per_second) -
                                            kBackwardPerForward * prices.cover_seconds);
  return effect;
}

}  // namespace memplan::planner
