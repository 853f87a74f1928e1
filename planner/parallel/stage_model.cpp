#include "planner/parallel/stage_model.h"

#include <cmath>
#include <functional>

#include "core/bytes.h"

namespace memplan::planner {
namespace {

// Every rank holds cuBLAS's workspaces, and partly used pages at the ends of its streams' segments.
constexpr double kFixedBytes = 130.0 * kMiB;
// Even expandable segments have holes. This is their share of what the passes allocate and free.
constexpr double kHoles = 0.04;
// The loss's temporaries are the largest blocks, and leave larger holes: this share of them.
constexpr double kLogitHoles = 0.05;
// Interleaved chunks free their activations out of order, which breaks up the room for those.
constexpr double kInterleavedLogitHoles = 0.2;
// A collective beside kernels takes some multiprocessors, so this share of the overlap is lost.
constexpr double kContention = 0.1;
// For each byte that FSDP copies into or out of its flat buffers: a read and a write at 2.5 TB/s.
constexpr double kFsdpCopySeconds = 2 / 2.5e12;
// How long the host waits in a step for each FSDP unit whose state is offloaded.
constexpr double kOffloadSeconds = 1e-3;
// An interleaved schedule keeps the weights of at most so many chunks gathered.
constexpr double kGatheredChunks = 3;

template <class Combine>
Part combine(const Part& a, const Part& b, const Combine& with) {
  Part result;
  for (const auto field :
       {&Part::weights, &Part::gradients, &Part::saved, &Part::temporary, &Part::with_gradients,
        &Part::forward_seconds, &Part::backward_seconds, &Part::forward_reductions,
        &Part::backward_reductions, &Part::expert_weights, &Part::expert_gradients, &Part::routed,
        &Part::keys_and_values}) {
    result.*field = with(a.*field, b.*field);
  }
  return result;
}

double real(std::int64_t count) { return static_cast<double>(count); }

// The time of kernels and communication that run side by side.
double overlapped(double compute, double traffic) {
  return std::max(compute, traffic) + kContention * std::min(compute, traffic);
}

// What one of `ep` ranks has of a layer. With no expert parallelism, experts are ordinary weights.
Part with_own_experts(Part layer, std::int64_t ep) {
  const double shed = 1 - 1 / real(ep);
  layer.weights -= shed * layer.expert_weights;
  layer.gradients -= shed * layer.expert_gradients;
  layer.with_gradients = std::min(layer.with_gradients, layer.temporary + layer.gradients);
  layer.expert_weights *= ep > 1 ? 1 - shed : 0;
  layer.expert_gradients *= ep > 1 ? 1 - shed : 0;
  return layer;
}

}  // namespace

// The parts that one stage has.
struct StageModel::Holding {
  Part embedding;
  Part head;
  Part all;
  StageRelief relief;
};

// What the micro-batches in flight hold at three moments of the newest one's backward pass, with
// the gradients that are being made.
struct StageModel::Activations {
  double at_loss = 0;
  double in_last_layer = 0;
  double in_first_layer = 0;
  double of_the_others = 0;  // once the pass has ended
  double of_a_chunk = 0;     // what each pass through one chunk saves
};

StageModel::StageModel(const Variant& variant, const std::vector<Part>& layers,
                       const OptimizerCost& optimizer, const Cluster& cluster, Degrees degrees,
                       std::vector<std::int64_t> chunks)
    : variant_(variant),
      optimizer_(optimizer),
      cluster_(cluster),
      degrees_(degrees),
      chunks_(std::move(chunks)),
      ladder_(make_ladder(layers)),
      before_(1) {
  for (const Part& whole : layers) {
    const Part layer = with_own_experts(whole, degrees.ep);
    before_.push_back(combine(before_.back(), layer, std::plus()));
    largest_ = combine(largest_, layer, std::ranges::max);
  }
}

Ladder StageModel::make_ladder(const std::vector<Part>& layers) const {
  std::vector<Ladder::Kind> kinds;
  kinds.reserve(variant_.options.size());
  for (const std::vector<LayerOption>& options : variant_.options) kinds.push_back({options});
  std::vector<std::size_t> indices;
  for (const Part& layer : layers) {
    kinds.at(layer.kind).collective_seconds = layer_traffic(layer, 1, false);
    indices.push_back(layer.kind);
  }
  return {kinds, std::move(indices)};
}

bool uses_fsdp(Degrees degrees, bool offloads_state) {
  return degrees.shard > 1 || offloads_state || (degrees.dp > 1 && degrees.pp == 1);
}

Part StageModel::sum(std::int64_t first, std::int64_t end) const {
  return combine(before_.at(static_cast<std::size_t>(end)),
                 before_.at(static_cast<std::size_t>(first)), std::minus());
}

// One rank's shards of `all` bytes, of which so many are experts'.
double StageModel::sharded(double all, double experts) const {
  return (all - experts) / real(degrees_.shard) + experts / real(degrees_.expert_shard());
}

// How many micro-batches' worth of its layers a stage holds at once.
double StageModel::in_flight(std::int64_t stage) const {
  const std::int64_t chunks = schedule_.interleave;
  const std::int64_t later = degrees_.pp - 1 - stage;
  const std::int64_t warm_up = chunks == 1 ? later : (chunks - 1) * degrees_.pp + 2 * later;
  return real(std::min(schedule_.micro_batches * chunks, warm_up + 1)) / real(chunks);
}

// The same, for chunks that differ in their layers. Each round of forward passes goes through a
// stage's chunks in order and each round of backward passes in reverse, so more passes of the first
// chunks are in flight.
StageModel::InFlight StageModel::most_in_flight(std::int64_t stage) const {
  const std::int64_t chunks = schedule_.interleave;
  if (chunks_.empty()) return {in_flight(stage), in_flight(stage)};
  const std::int64_t round = degrees_.pp;
  const auto layers_in = [&](std::int64_t passes, bool is_backward) {
    std::int64_t layers = 0;
    for (std::int64_t turn = 0; turn < chunks; ++turn) {
      const std::int64_t chunk = is_backward ? chunks - 1 - turn : turn;
      const std::int64_t in_last_round = passes % (round * chunks) - turn * round;
      layers +=
          chunks_.at(static_cast<std::size_t>(chunk * round + stage)) *
          (passes / (round * chunks) * round + std::clamp<std::int64_t>(in_last_round, 0, round));
    }
    return layers;
  };
  const std::int64_t ahead = std::llround(in_flight(stage) * real(chunks));
  const std::int64_t steady = std::min(round * chunks, schedule_.micro_batches * chunks - ahead);
  const double stage_layers = real(layers_in(round * chunks, false)) / real(round);
  InFlight most;
  for (std::int64_t done = 0; done <= steady; ++done) {
    const double now = real(layers_in(ahead + done, false) - layers_in(done, true)) / stage_layers;
    most.ever = std::max(most.ever, now);
    if (done % (round * chunks) < round) most.at_loss = std::max(most.at_loss, now);
  }
  return most;
}

void StageModel::set_schedule(Schedule schedule) {
  const bool is_alike = !most_in_flight_.empty() &&
                        schedule.micro_batches == schedule_.micro_batches &&
                        schedule.interleave == schedule_.interleave;
  schedule_ = schedule;
  if (is_alike) return;
  most_in_flight_.clear();
  for (std::int64_t stage = 0; stage < degrees_.pp; ++stage)
    most_in_flight_.push_back(most_in_flight(stage));
}

StageModel::Activations StageModel::activations(std::int64_t stage, const Holding& held) const {
  const double hidden = variant_.hidden;
  const StageRelief& relief = held.relief;
  const double kept = held.all.saved - held.head.saved - relief.all.saving + hidden;
  const InFlight most = most_in_flight_.at(static_cast<std::size_t>(stage));
  const double all = most.ever * kept;
  const double others = all - kept / real(schedule_.interleave);
  // What a layer offloads is on the GPU again while the layer after it runs.
  const double restored = relief.last.saving - relief.last.deferred + relief.before_last.in_transit;
  const double one_layer = largest_.saved - std::min(relief.first.deferred, relief.last.deferred);
  const double in_layer = largest_.with_gradients + hidden;
  const double logit_holes = schedule_.interleave > 1 ? kInterleavedLogitHoles : kLogitHoles;
  return {.at_loss = most.at_loss * kept + relief.last.in_transit + held.head.saved +
                     held.head.with_gradients + logit_holes * held.head.temporary,
          .in_last_layer = std::max(all + restored, others + one_layer) + in_layer,
          .in_first_layer = others + one_layer + in_layer,
          .of_the_others = others,
          .of_a_chunk = all - others};
}

// The peak of passes whose `gradients` stay unsharded. In a step's first run they appear only as
// each chunk's first backward pass frees its activations.
double StageModel::passes_with_whole_gradients(std::int64_t stage, const Activations& live,
                                               const Holding& held, double gradients) const {
  const double at_end = live.of_the_others + 2 * variant_.tied * (degrees_.pp == 1 ? 1 : 0);
  const double chunks = real(schedule_.interleave);
  const double round = real(degrees_.pp);
  // The backward passes that follow a forward pass, and so start with the most in flight.
  const double steady = (real(schedule_.micro_batches) - in_flight(stage)) * chunks + 1;
  const double present =
      schedule_.accumulation > 1 ? 1 : std::min(1.0, std::ceil((steady - 1) / round) / chunks);
  if (present == 1) {
    // Each new gradient is added to the old one, and freed.
    const double fresh = largest_.with_gradients - largest_.temporary;
    return gradients + std::max({live.at_loss, live.in_last_layer - fresh / 2,
                                 at_end + held.embedding.gradients});
  }
  const double freed = std::max(0.0, (chunks - 1) * round + 1 - steady) * live.of_a_chunk;
  const double early = present * (gradients - held.embedding.gradients - held.head.gradients);
  // The head has its gradient from the first pass on, and the embedding gets one with the last.
  const double head = steady > 1 ? held.head.gradients : 0;
  const double again = degrees_.pp > 1 ? held.embedding.gradients - live.of_a_chunk : 0;
  return std::max(
      {early + head + live.at_loss, early + live.in_last_layer + held.head.gradients,
       live.in_first_layer + gradients - largest_.gradients - held.embedding.gradients - freed,
       (degrees_.pp > 1 ? live.in_last_layer - live.of_a_chunk : 0) + gradients - freed,
       at_end + gradients - freed + std::max(0.0, again)});
}

// The peak of passes in which FSDP reduces each unit's gradients as they appear. It copies them
// into a flat buffer, which it keeps until the next unit's are ready. The head's are reduced last.
double StageModel::passes_under_fsdp(const Activations& live, const Holding& held) const {
  const Part& head = held.head;
  const Part& embedding = held.embedding;
  const bool keeps_experts = degrees_.expert_shard() == 1 && !schedule_.offloads_state;
  const double weights = largest_.weights - (keeps_experts ? largest_.expert_weights : 0);
  const double gradients = largest_.gradients - (keeps_experts ? largest_.expert_gradients : 0);
  const double own_experts = keeps_experts ? held.all.expert_gradients : 0;
  const double own_weights = keeps_experts ? held.all.expert_weights : 0;
  const bool gathers_once = schedule_.zero < 3;
  const bool accumulates = schedule_.accumulation > 1;
  const double early = (gathers_once ? held.all.weights - own_weights : head.weights) +
                       (accumulates ? own_experts : 0);
  const double late = (gathers_once && accumulates ? held.all.weights - own_weights
                                                   : head.weights + embedding.weights) +
                      own_experts + head.gradients;
  const double in_layer = gradients + (gathers_once ? 0 : weights);
  return std::max(
      {early + live.at_loss, early + head.gradients + live.in_last_layer + in_layer,
       late - embedding.weights + live.in_first_layer + in_layer,
       late + gradients + embedding.gradients + 2 * variant_.tied,
       late + std::max(embedding.gradients - embedding.weights, 0.0) + embedding.gradients});
}

// Each stream has its own segments, so the streams' peaks add up. All-gathers fill the segments of
// one of FSDP's streams, and reduced gradients those of another.
double StageModel::fsdp_streams(const Holding& held) const {
  const bool keeps_experts = degrees_.expert_shard() == 1 && !schedule_.offloads_state;
  const double experts = keeps_experts ? 0 : largest_.expert_weights;
  const double layer = largest_.weights - largest_.expert_weights;
  const double gathering =
      degrees_.shard == 1 || schedule_.interleave > 1
          ? 0
          : std::max({held.head.weights + std::max(held.embedding.weights, layer),
                      held.embedding.weights + layer, layer + std::max(layer, experts)});
  const double own_experts = keeps_experts ? held.all.expert_gradients : 0;
  const double reduced = sharded(held.all.gradients, held.all.expert_gradients) - own_experts;
  // Each chunk of an interleaved stage has streams of its own.
  const double unit =
      std::max({largest_.gradients - (keeps_experts ? largest_.expert_gradients : 0),
                held.head.gradients, held.embedding.gradients}) /
      real(degrees_.shard) * real(schedule_.interleave);
  // Replicas hold the gradients that they all-reduce until the pass ends, even if those then go to
  // the host.
  if (schedule_.offloads_state) {
    const double lone_experts = degrees_.expert_replicas() > 1
                                    ? 0
                                    : sharded(held.all.expert_gradients, held.all.expert_gradients);
    // Each shard passes through the gathering stream on its way from the host.
    const double staged =
        gathering > 0 ? std::max(held.head.weights, layer) / real(degrees_.shard) : 0;
    return gathering + staged + std::max(unit, degrees_.dp > 1 ? reduced - lone_experts : 0);
  }
  const bool adds_up = schedule_.accumulation > 1 && (schedule_.zero > 1 || degrees_.pp > 1);
  return gathering + reduced + (adds_up ? unit : 0);
}

double StageModel::peak(std::int64_t stage, const Holding& held) const {
  const Part& all = held.all;
  const bool has_state = !schedule_.offloads_state;
  const double gradients = has_state ? sharded(all.gradients, all.expert_gradients) : 0;
  // torch.distributed.pipelining has a buffer for each micro-batch and each side of a chunk.
  const double sides =
      real(2 * schedule_.interleave - (stage == 0 ? 1 : 0) - (stage + 1 == degrees_.pp ? 1 : 0));
  const double resident = (has_state ? sharded(all.weights, all.expert_weights) : 0) +
                          gradients * optimizer_.state +
                          sides * (real(schedule_.micro_batches) + 1) * variant_.hidden;
  const Activations live = activations(stage, held);
  const double update = gradients * optimizer_.temporary;
  if (!uses_fsdp(degrees_, schedule_.offloads_state)) {
    const double passes = passes_with_whole_gradients(stage, live, held, gradients);
    return resident + std::max(passes, gradients + update) * (1 + kHoles);
  }
  const bool keeps_experts = degrees_.expert_shard() == 1 && has_state;
  double passes = 0;
  if (degrees_.pp > 1 || (schedule_.zero == 1 && schedule_.accumulation > 1)) {
    // The weights and gradients stay unsharded until the last micro-batch.
    const double gathered = (all.weights - (keeps_experts ? all.expert_weights : 0)) *
                            std::min(1.0, kGatheredChunks / real(schedule_.interleave));
    passes = gathered + passes_with_whole_gradients(stage, live, held, all.gradients);
  } else {
    passes = passes_under_fsdp(live, held);
  }
  return resident + fsdp_streams(held) +
         std::max(passes, update + (keeps_experts ? all.expert_gradients : 0)) * (1 + kHoles);
}

// The seconds that so many layers spend in collectives on their activations, in one pass.
double StageModel::layer_traffic(const Part& layers, double count, bool is_backward) const {
  const double reductions = is_backward ? layers.backward_reductions : layers.forward_reductions;
  // The backward pass gathers the keys and values again, and sends their gradients round in fp32.
  const double ring = (is_backward ? 3 : 1) *
                      cluster_.pass(layers.keys_and_values / count, degrees_.cp, degrees_.tp);
  return reductions * cluster_.all_reduce(variant_.reduced, degrees_.tp, 1) +
         count * (ring + kRoundTrip * cluster_.all_to_all(layers.routed / count, degrees_.ep));
}

// No layer follows the last of a chunk to hide its copies, and offloaded state keeps the link busy.
double StageModel::measure_seconds(std::int64_t stage, const StageRelief& relief) const {
  const double chunk_ends = real(schedule_.interleave - (stage + 1 == degrees_.pp ? 1 : 0));
  const double exposed =
      schedule_.offloads_state ? relief.all.in_transit : chunk_ends * relief.last.in_transit;
  return relief.all.seconds + transfer_seconds(kRoundTrip * exposed, cluster_.host_rate);
}

void StageModel::time(std::int64_t stage, StageChoice& choice, const Holding& held) const {
  const auto [dp, shard, tp, pp, cp, ep] = degrees_;
  const Part& all = held.all;
  const double count = real(choice.end - choice.first);
  double forward = all.forward_seconds + layer_traffic(all, std::max(count, 1.0), false);
  double backward = all.backward_seconds + layer_traffic(all, std::max(count, 1.0), true) +
                    measure_seconds(stage, held.relief);
  const std::int64_t expert_shard = degrees_.expert_shard();
  const double replicate =
      cluster_.all_reduce((all.gradients - all.expert_gradients) / real(shard), dp, shard * tp) +
      cluster_.all_reduce(all.expert_gradients / real(expert_shard), degrees_.expert_replicas(),
                          expert_shard * ep);
  const double host_share = real(std::min(cluster_.node_size, degrees_.stage_ranks() * pp));
  choice.step_seconds =
      sharded(all.gradients, all.expert_gradients) *
      (schedule_.offloads_state ? optimizer_.host_seconds * host_share : optimizer_.seconds);

  if (!uses_fsdp(degrees_, schedule_.offloads_state)) {
    choice.step_seconds += replicate;
  } else {
    const double units = count + 1;
    if (schedule_.offloads_state) choice.step_seconds += units * kOffloadSeconds;
    const auto traffic = [&](double bytes, double experts) {
      return units * (cluster_.pass((bytes - experts) / units, shard, tp) +
                      cluster_.pass(experts / units, expert_shard, ep)) +
             (schedule_.offloads_state
                  ? transfer_seconds(sharded(bytes, experts), cluster_.host_rate)
                  : 0);
    };
    const double gather = traffic(all.weights, all.expert_weights);
    const double scatter = traffic(all.gradients, all.expert_gradients);
    if (pp > 1) {
      // With more chunks than stay gathered, each round of micro-batches gathers them twice.
      if (real(schedule_.interleave) > kGatheredChunks)
        backward = overlapped(backward, kRoundTrip * gather / real(pp));
      choice.run_seconds = overlapped(forward, gather) - forward + scatter + replicate;
    } else {
      const double gathering =
          overlapped(forward + all.weights * kFsdpCopySeconds, gather) + gather / units - forward;
      const bool regathers = schedule_.zero == 3;
      const double copying = ((regathers ? all.weights : 0) + all.gradients) * kFsdpCopySeconds;
      const double beside = (regathers ? gather : 0) + scatter;
      const double usual = overlapped(backward + copying, beside);
      choice.step_seconds +=
          overlapped(backward + copying, beside + replicate) - usual + replicate / units;
      const double scattering = usual + scatter / units - backward;
      (regathers ? forward : choice.step_seconds) += gathering;
      (schedule_.zero > 1 ? backward : choice.step_seconds) += scattering;
    }
  }
  const double hand_over = cluster_.hand_over(variant_.hidden, degrees_.stage_ranks() * pp);
  choice.seconds =
      forward + backward + (pp > 1 ? kRoundTrip * real(schedule_.interleave) * hand_over : 0);
}

StageChoice StageModel::price(std::int64_t stage, StageChoice choice,
                              const StageRelief& relief) const {
  Holding held{.embedding = stage == 0 ? variant_.embedding : Part(),
               .head = stage + 1 == degrees_.pp ? variant_.head : Part(),
               .all = {},
               .relief = relief};
  if (degrees_.pp == 1 && variant_.tied > 0) {
    held.embedding.weights -= variant_.tied;
    held.embedding.gradients = std::max(0.0, held.embedding.gradients - variant_.tied);
  }
  held.all = combine(sum(choice.first, choice.end), combine(held.embedding, held.head, std::plus()),
                     std::plus());
  choice.peak = peak(stage, held) + kFixedBytes;
  const double state =
      sharded(held.all.weights, held.all.expert_weights) +
      sharded(held.all.gradients, held.all.expert_gradients) * (1 + optimizer_.state);
  choice.host = (schedule_.offloads_state ? state : 0) +
                relief.all.host * most_in_flight_.at(static_cast<std::size_t>(stage)).ever;
  time(stage, choice, held);
  return choice;
}

}  // namespace memplan::planner
