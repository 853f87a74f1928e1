#include "planner/parallel/layer_options.h"

#include <algorithm>
#include <array>

#include "planner/executor_time.h"

namespace memplan::planner {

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

Relief LayerGraph::relief_of(const SectionChoice& choice, const GpuProfile& gpu) const {
  if (choice.recompute.empty() && choice.offload.empty()) return {};
  const ChoiceEffect effect = effect_of(choice, run, prices, gpu);
  const auto saved = static_cast<double>(std::ranges::count_if(run.values, &SurveyValue::saved));
  const double following =
      static_cast<double>(run.ops.size()) * python::kFollowOp + saved * python::kSave;
  // Each pass lasts as long as the GPU or the host takes, whichever is longer.
  const double forward = std::max(
      effect.stall.forward, effect.host.forward + following * host_slowness(gpu) - idle.forward);
  const double backward =
      std::max(effect.stall.backward + effect.recompute_seconds,
               effect.host.backward + saved * python::kUnpack * host_slowness(gpu) - idle.backward);
  const auto sent = static_cast<double>(effect.offloaded_bytes);
  return {static_cast<double>(effect.recomputed_bytes) + sent, sent, sent, forward + backward};
}

std::vector<SectionChoice> LayerGraph::best_choices(const GpuProfile& gpu) const {
  const std::vector<SectionChoice> choices = choices_for(run, prices, gpu, true);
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
