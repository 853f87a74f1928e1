#include "planner/parallel/stage_model.h"

#include <functional>

#include "core/bytes.h"

namespace memplan::planner {
namespace {

// Every rank holds cuBLAS's workspaces, and partly used pages at the ends of its streams' segments.
constexpr double kFixedBytes = 200.0 * kMiB;
// Reserved bytes for each live byte, since even expandable segments have holes.
constexpr double kHoles = 1.04;
// A further factor for the loss's temporaries, which are the largest blocks and leave larger holes.
constexpr double kLogitHoles = 1.25;
// A collective beside kernels takes some multiprocessors, so this share of the overlap is lost.
constexpr double kContention = 0.1;
// For each byte that FSDP copies into or out of its flat buffers: a read and a write at 2.5 TB/s.
constexpr double kFsdpCopySeconds = 2 / 2.5e12;
// How long the host waits in a step for each FSDP unit whose state is offloaded.
constexpr double kOffloadSeconds = 1e-3;
// How many units' reduced gradients FSDP is taken to have in flight at once.
constexpr double kReducedInFlight = 2;
// How many unsharded copies of a layer's gradients are taken to be alive at once under FSDP.
constexpr double kLayerGradientCopies = 3;
// The same for the embedding's gradients, at the end of the backward pass.
constexpr double kEmbeddingGradientCopies = 2;

template <class Combine>
Part combine(const Part& a, const Part& b, const Combine& with) {
  Part result;
  for (const auto field :
       {&Part::weights, &Part::gradients, &Part::saved, &Part::temporary, &Part::forward_seconds,
        &Part::backward_seconds, &Part::forward_reductions, &Part::backward_reductions,
        &Part::light_saving, &Part::light_seconds}) {
    result.*field = with(a.*field, b.*field);
  }
  return result;
}

double real(std::int64_t count) { return static_cast<double>(count); }

// The time of kernels and communication that run side by side.
double overlapped(double compute, double traffic) {
  return std::max(compute, traffic) + kContention * std::min(compute, traffic);
}

}  // namespace

// The parts that one stage has.
struct StageModel::Holding {
  Part embedding;
  Part head;
  Part all;
  Part recomputed;
  Part lightened;
};

StageModel::StageModel(const Variant& variant, const OptimizerCost& optimizer,
                       const Cluster& cluster, Degrees degrees)
    : variant_(variant), optimizer_(optimizer), cluster_(cluster), degrees_(degrees), before_(1) {
  for (const Part& layer : variant.layers) {
    before_.push_back(combine(before_.back(), layer, std::plus()));
    largest_ = combine(largest_, layer, std::ranges::max);
  }
}

bool uses_fsdp(Degrees degrees, bool offloads_state) {
  return degrees.shard > 1 || offloads_state || (degrees.dp > 1 && degrees.pp == 1);
}

Part StageModel::sum(std::int64_t first, std::int64_t end) const {
  return combine(before_.at(static_cast<std::size_t>(end)),
                 before_.at(static_cast<std::size_t>(first)), std::minus());
}

double StageModel::peak(std::int64_t stage, const StageChoice& choice, const Holding& held) const {
  const double share = schedule_.offloads_state ? 0 : 1 / real(degrees_.shard);
  const double gradients = held.all.gradients * share;
  const double in_flight = real(std::min(schedule_.micro_batches, degrees_.pp - stage));
  // torch.distributed.pipelining has a buffer for each micro-batch and neighbour.
  const double neighbours = (stage > 0 ? 1 : 0) + (stage + 1 < degrees_.pp ? 1 : 0);
  const double resident = held.all.weights * share + gradients * optimizer_.state +
                          neighbours * (real(schedule_.micro_batches) + 1) * variant_.hidden;
  const double activations =
      in_flight * (held.all.saved - held.recomputed.saved - held.lightened.light_saving +
                   real(choice.recomputed - choice.offloaded + 1) * variant_.hidden);
  const double at_loss = activations + kLogitHoles * held.head.temporary;
  const double in_layer = activations - held.head.saved + largest_.temporary +
                          (choice.recomputed + choice.lightened > 0 ? largest_.saved : 0);
  const double update = gradients * optimizer_.temporary;
  const double at_ends = std::max(held.head.gradients, held.embedding.gradients);

  if (!uses_fsdp(degrees_, schedule_.offloads_state)) {
    // Unless gradients accumulate over passes, they appear only as the activations are freed. So
    // the peak comes either early in the backward pass or late, and never holds both in full.
    const bool accumulates = schedule_.micro_batches * schedule_.accumulation > 1;
    const double early = std::max(at_loss, in_layer + largest_.gradients) + held.head.gradients +
                         (accumulates ? gradients : 0);
    const double late =
        gradients + std::max(update, largest_.saved + largest_.temporary + at_ends + variant_.tied);
    return resident + std::max(early, late + (accumulates ? activations : 0) * (1 - 1 / in_flight));
  }
  // Each stream has its own segments, so the streams' peaks add up. All-gathers fill the segments
  // of one stream, and reduced gradients those of another.
  const double unit = std::max({largest_.weights, held.head.weights, held.embedding.weights});
  const double gathering =
      degrees_.shard > 1 || schedule_.offloads_state
          ? unit + std::max(largest_.weights, std::min(held.head.weights, held.embedding.weights))
          : 0;
  // Replicas hold the gradients that they all-reduce until the pass ends, even if those then go to
  // the host.
  const double reduced = ((degrees_.dp > 1 || !schedule_.offloads_state ? held.all.gradients : 0) +
                          kReducedInFlight * std::max(largest_.gradients, at_ends)) /
                         real(degrees_.shard);
  if (degrees_.pp > 1) {
    // A pipeline stage keeps its weights and gradients unsharded until its last micro-batch.
    const double passes = std::max({at_loss, in_layer + largest_.gradients, at_ends}) + at_ends;
    return resident + gathering + reduced +
           std::max(update, held.all.weights + held.all.gradients + passes);
  }
  const double at_end =
      held.head.gradients + variant_.tied +
      std::max(held.embedding.weights + kEmbeddingGradientCopies * held.embedding.gradients +
                   largest_.gradients,
               held.head.gradients);
  const double passes = std::max({at_loss + held.head.gradients,
                                  in_layer + held.head.gradients + largest_.weights +
                                      kLayerGradientCopies * largest_.gradients,
                                  at_end});
  return resident + gathering + reduced + std::max(update, held.head.weights + passes);
}

void StageModel::time(StageChoice& choice, const Holding& held) const {
  const auto [dp, shard, tp, pp] = degrees_;
  const double reduction = cluster_.all_reduce(variant_.hidden, tp, 1);
  double forward = held.all.forward_seconds + held.all.forward_reductions * reduction;
  double backward = held.all.backward_seconds + held.recomputed.forward_seconds +
                    held.lightened.light_seconds +
                    (held.all.backward_reductions + held.recomputed.forward_reductions +
                     held.lightened.forward_reductions) *
                        reduction;
  const double gradients = held.all.gradients / real(shard);
  const double replicate = cluster_.all_reduce(gradients, dp, shard * tp);
  const double host_share = real(std::min(cluster_.node_size, dp * shard * tp * pp));
  choice.step_seconds = gradients * (schedule_.offloads_state ? optimizer_.host_seconds * host_share
                                                              : optimizer_.seconds);

  if (!uses_fsdp(degrees_, schedule_.offloads_state)) {
    choice.step_seconds += replicate;
  } else {
    const double units = real(choice.end - choice.first + 1);
    if (schedule_.offloads_state) choice.step_seconds += units * kOffloadSeconds;
    const auto traffic = [&](double bytes) {
      return units * cluster_.pass(bytes / units, shard, tp) +
             (schedule_.offloads_state ? transfer_seconds(bytes / real(shard), cluster_.host_rate)
                                       : 0);
    };
    const double gather = traffic(held.all.weights);
    const double scatter = traffic(held.all.gradients);
    if (pp > 1) {
      choice.run_seconds = overlapped(forward, gather) - forward + scatter + replicate;
    } else {
      forward = overlapped(forward + held.all.weights * kFsdpCopySeconds, gather) + gather / units;
      backward += (held.all.weights + held.all.gradients) * kFsdpCopySeconds;
      const double usual = overlapped(backward, gather + scatter);
      choice.step_seconds +=
          overlapped(backward, gather + scatter + replicate) - usual + replicate / units;
      backward = usual + scatter / units;
    }
  }
  choice.seconds =
      forward + backward +
      transfer_seconds(kRoundTrip * real(choice.offloaded) * variant_.hidden, cluster_.host_rate) +
      (pp > 1 ? kRoundTrip * cluster_.hand_over(variant_.hidden, dp * shard * tp * pp) : 0);
}

StageChoice StageModel::price(std::int64_t stage, StageChoice choice) const {
  Holding held{.embedding = stage == 0 ? variant_.embedding : Part(),
               .head = stage + 1 == degrees_.pp ? variant_.head : Part(),
               .all = {},
               .recomputed = sum(choice.first, choice.first + choice.recomputed),
               .lightened = sum(choice.first + choice.recomputed,
                                choice.first + choice.recomputed + choice.lightened)};
  if (degrees_.pp == 1 && variant_.tied > 0) {
    held.embedding.weights -= variant_.tied;
    held.embedding.gradients = std::max(0.0, held.embedding.gradients - variant_.tied);
  }
  held.all = combine(sum(choice.first, choice.end), combine(held.embedding, held.head, std::plus()),
                     std::plus());
  choice.peak = peak(stage, choice, held) * kHoles + kFixedBytes;
  const double state = held.all.weights + held.all.gradients * (1 + optimizer_.state);
  choice.host = (schedule_.offloads_state ? state / real(degrees_.shard) : 0) +
                real(choice.offloaded * std::min(schedule_.micro_batches, degrees_.pp - stage)) *
                    variant_.hidden;
  time(choice, held);
  return choice;
}

}  // namespace memplan::planner
