#include "planner/parallel/layer_options.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace memplan::planner {
namespace {

// A layer's graph comes from a forward pass alone. Its backward pass is taken to have one event for
// each op, in reverse, and to ask for a value at the last op that reads it.
SectionRun with_backward_pass(SectionRun run) {
  const std::int64_t ops = std::ssize(run.ops);
  for (SurveyValue& value : run.values) value.unpacked_at = ops - value.producer;
  for (std::int64_t event = ops; const SurveyOp& op : run.ops) {
    for (const int input : op.inputs)
      run.values.at(static_cast<std::size_t>(input)).unpacked_at = event;
    --event;
  }
  return run;
}

// A value is recomputed only when it is asked for, and by then later ones are freed.
Bytes deferred_bytes(const SectionRun& run, const RunPrices& prices,
                     const std::vector<Need>& needs) {
  const std::size_t ops = run.ops.size();
  std::vector<Bytes> changes(ops + 3);
  Bytes saved = 0;
  for (std::size_t i = 0; i < needs.size(); ++i) {
    const SurveyValue& value = run.values[i];
    if (!needs[i].arises()) continue;
    const std::int64_t last =
        value.saved ? std::ssize(run.ops) - value.producer : needs[i].until - 1;
    changes.at(needs[i].is_recomputed ? static_cast<std::size_t>(needs[i].first) : 0) +=
        prices.bytes[i];
    changes.at(static_cast<std::size_t>(last + 1)) -= prices.bytes[i];
    saved += value.saved ? prices.bytes[i] : 0;
  }
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  return std::max<Bytes>(0, saved - std::ranges::max(changes));
}

}  // namespace

std::span<const double> prices_of_memory() {
  static constexpr auto kPrices = [] {
    std::array<double, 30> prices{};
    for (double price = 1e-13; double& each : prices) {
      each = price;
      price *= 1.5;
    }
    prices.back() = 1;
    return prices;
  }();
  return kPrices;
}

LayerGraph::LayerGraph(SectionRun run, RunPrices prices, PassSeconds idle)
    : run_(with_backward_pass(std::move(run))), prices_(std::move(prices)), idle_(idle) {}

Relief LayerGraph::relief_of(const SectionChoice& choice, const GpuProfile& gpu) const {
  if (choice.recompute.empty() && choice.offload.empty()) return {};
  const ChoiceEffect effect = effect_of(choice, run_, prices_, gpu);
  const PassSeconds following = following_seconds(run_, gpu);
  // Each pass lasts as long as the GPU or the host takes, whichever is longer.
  const double forward =
      std::max(effect.stall.forward, effect.host.forward + following.forward - idle_.forward);
  const double backward = std::max(effect.stall.backward + effect.recompute_seconds,
                                   effect.host.backward + following.backward - idle_.backward);
  const auto sent = static_cast<double>(effect.offloaded_bytes);
  return {static_cast<double>(effect.recomputed_bytes) + sent, sent, sent, forward + backward,
          static_cast<double>(deferred_bytes(run_, prices_, effect.needs))};
}

std::vector<SectionChoice> LayerGraph::best_choices(const GpuProfile& gpu) const {
  const std::vector<SectionChoice> choices = choices_for(run_, prices_, gpu, true);
  std::vector<Relief> reliefs;
  reliefs.reserve(choices.size());
  for (const SectionChoice& choice : choices) reliefs.push_back(relief_of(choice, gpu));
  std::vector<SectionChoice> best;
  auto last = reliefs.begin();  // which keeps everything
  for (const double price : prices_of_memory()) {
    const auto cheapest = std::ranges::min_element(
        reliefs, {}, [&](const Relief& each) { return each.seconds - price * each.saving; });
    if (cheapest != last)
      best.push_back(choices[static_cast<std::size_t>(cheapest - reliefs.begin())]);
    last = cheapest;
  }
  return best;
}

}  // namespace memplan::planner
