#include "planner/single_gpu/model_state.h"

#include <algorithm>

namespace memplan::planner {
namespace {

// A fused update reads a weight and its gradient, and writes the weight.
constexpr Bytes kFusedWeightPasses = 3;
// It reads and writes the optimizer's state.
constexpr Bytes kFusedStatePasses = 2;
// It takes 1.55 times as long as that traffic would at full rate. The 1e-9 is for a rate in GB/s.
constexpr double kFusedUpdateScale = 1.55e-9;

// Beside the copies and the script's own thread, the CPU reaches this share of its rate of updates.
constexpr double kCpuRateShare = 0.64;
// An optimizer that is not fused runs on the CPU at this share of a fused one's rate.
constexpr double kUnfusedCpuShare = 0.25;

// The copies that the host starts for each tensor. A CPU update and a gradient on the host each
// take one in either direction. State on the host takes that for two tensors, as Adam has.
constexpr double kCpuUpdateCopies = 2;
constexpr double kHostGradientCopies = 2;
constexpr double kHostStateCopies = 4;
// Each time that the script goes over a gradient on the host, it is fetched, and mostly sent back.
constexpr double kCopiesPerGradientPass = 1.6;

// Two chunks' state is on the GPU at once: the one being updated, and the one fetched ahead.
constexpr Bytes kVisitingChunks = 2;

Period update_period(const StateMode& mode) {
  return mode.in_backward ? Period::kBackward : Period::kUpdate;
}

// The chunk's share of the traced update.
double share_of_update(const Packing& packing, const Chunk& chunk) {
  Bytes trained = 1;
  for (const Chunk& each : packing.chunks) trained += each.trained;
  return static_cast<double>(chunk.trained) / static_cast<double>(trained);
}

// Holds `bytes` from when the previous chunk's gradients are complete until the next chunk's are.
Hold around(const Step& step, const Packing& packing, const Chunk& chunk, Bytes bytes) {
  Hold hold{chunk.ready_at - 1, step.end, bytes};
  std::int64_t earlier = -1;
  for (const Chunk& other : packing.chunks) {
    if (other.ready_at < chunk.ready_at) earlier = std::max(earlier, other.ready_at);
    if (other.ready_at > chunk.ready_at) hold.end = std::min(hold.end, other.ready_at);
  }
  if (earlier >= 0) hold.begin = earlier;
  return hold;
}

void hold_gradients(const Step& step, const Packing& packing, const Chunk& chunk,
                    const StateMode& mode, ChunkOption& option) {
  for (const std::size_t index : chunk.parameters) {
    for (const auto& [event, allocation] : step.survey.parameters[index].gradients) {
      if (!step.contains(event) || allocation < 0) continue;
      Hold life = step.timeline.life_of(allocation);
      // A gradient that the script zeroes, rather than frees, is there from the start of the step.
      life.begin = life.begin < step.begin && !mode.in_backward ? step.begin : event - 1;
      if (mode.in_backward || option.gradients_on_host) {
        life.begin = event - 1;
        life.end = option.cpu_update() || !mode.in_backward ? around(step, packing, chunk, 0).end
                                                            : chunk.ready_at + 1;
      }
      option.cost.holds.push_back(life);
      break;
    }
  }
}

// Weights that live on the host are loaded for every forward and every backward pass.
void price_host_weights(const Step& step, const Packing& packing, const Chunk& chunk,
                        const StateMode& mode, ChunkOption& option) {
  Cost& cost = option.cost;
  const auto passes =
      std::max<std::int64_t>(1, std::ranges::count_if(step.survey.runs, [&](const SectionRun& run) {
                               return run.is_last && step.contains(run.begin);
                             }));
  const auto weights = std::ranges::count_if(
      chunk.parameters, [&](std::size_t i) { return step.survey.parameters[i].pageable; });
  const Bytes loaded = passes * packing.chunk_bytes;
  cost.host_bytes += packing.chunk_bytes;
  for (const Period pass : {Period::kForward, Period::kBackward}) {
    cost.load.on(pass, Lane::kPython) +=
        step.on_host(python::kPageWeight) * static_cast<double>(weights);
    cost.copy(pass, loaded, 0, step.gpu);
  }
  // An update on the GPU writes the weights back. After the backward pass, it must load them too.
  if (chunk.trained > 0 && !option.cpu_update()) {
    cost.copy(update_period(mode), mode.in_backward ? 0 : packing.chunk_bytes, packing.chunk_bytes,
              step.gpu);
  }
}

void price_host_gradients(const Step& step, const Chunk& chunk, const StateMode& mode,
                          const Habits& habits, ChunkOption& option) {
  Cost& cost = option.cost;
  cost.host_bytes += chunk.trained;
  cost.copy(Period::kBackward, 0, chunk.trained, step.gpu);
  if (!option.cpu_update()) cost.copy(update_period(mode), chunk.trained, 0, step.gpu);
  if (mode.in_backward) return;
  for (const Lane lane :
       {Lane::kCompute, Lane::kToDevice, Lane::kToHost, Lane::kBothWays, Lane::kCpu, Lane::kPython})
    cost.load.on(Period::kUpdate, lane) += gradient_pass_seconds(step, chunk, habits);
}

void price_gpu_update(const Step& step, const Packing& packing, std::size_t index,
                      const StateMode& mode, ChunkOption& option) {
  const Chunk& chunk = packing.chunks[index];
  const GpuProfile& gpu = step.gpu;
  const Period period = update_period(mode);
  Cost& cost = option.cost;
  cost.load.on(period, Lane::kCompute) += update_seconds(step, packing, chunk, mode).device;
  if (mode.in_backward && !mode.fused)
    cost.holds.push_back({chunk.ready_at - 1, chunk.ready_at + 1, chunk.trained});
  if (option.state_on_host) cost.copy(period, chunk.state, chunk.state, gpu);
  // shared_cost() leaves no room for an oversize chunk's visit, so the chunk pays for its own.
  if (chunk.oversize && (option.state_on_host || option.gradients_on_host)) {
    const Bytes visiting =
        (option.state_on_host ? chunk.state : 0) + (option.gradients_on_host ? chunk.trained : 0);
    cost.holds.push_back(mode.in_backward ? around(step, packing, chunk, visiting)
                                          : Hold{step.update_begin, step.end, visiting});
  }
}

// Fills in the option's cost.
void price_chunk(const Step& step, const Packing& packing, std::size_t index, const StateMode& mode,
                 const Habits& habits, ChunkOption& option) {
  const Chunk& chunk = packing.chunks[index];
  const Period period = update_period(mode);
  Cost& cost = option.cost;
  const Bytes resident =
      (option.weights_on_host ? 0 : chunk.pageable) + (option.state_on_host ? 0 : chunk.state);
  cost.holds.push_back({step.begin, step.end, resident});
  hold_gradients(step, packing, chunk, mode, option);
  if (option.weights_on_host) price_host_weights(step, packing, chunk, mode, option);
  if (chunk.trained == 0) return;

  const auto tensors = static_cast<double>(chunk.parameters.size());
  const double copies = (option.cpu_update()    ? kCpuUpdateCopies
                         : option.state_on_host ? kHostStateCopies
                                                : 0) +
                        (option.gradients_on_host ? kHostGradientCopies : 0);
  option.update_host_seconds = step.on_host(
      python::kUpdateChunk + tensors * (python::kUpdateTensor + copies * python::kCopy));
  if (!mode.fused && !option.cpu_update()) {
    option.update_host_seconds += python::kUnfusedShare *
                                  step.timeline.host_seconds(step.update_begin, step.end) *
                                  share_of_update(packing, chunk);
  }
  cost.load.on(period, Lane::kPython) += option.update_host_seconds;
  if (option.gradients_on_host) price_host_gradients(step, chunk, mode, habits, option);
  cost.host_bytes += option.state_on_host ? chunk.state : 0;
  if (option.cpu_update()) {
    // Weights that live on the GPU have a copy on the host, which is sent over after the update.
    cost.host_bytes += option.weights_on_host ? 0 : chunk.trained;
    cost.copy(period, option.weights_on_host ? 0 : chunk.trained, 0, step.gpu);
    cost.load.on(option.updater == Updater::kCpuOverlapped ? Period::kForward : period,
                 Lane::kCpu) += update_seconds(step, packing, chunk, mode).cpu;
  } else {
    price_gpu_update(step, packing, index, mode, option);
  }
}

}  // namespace

// If the plan fuses the optimizer, the GPU's time comes from the memory traffic.
UpdateSeconds update_seconds(const Step& step, const Packing& packing, const Chunk& chunk,
                             const StateMode& mode) {
  const Bytes traffic = kFusedWeightPasses * chunk.trained + kFusedStatePasses * chunk.state;
  const double cpu_rate = kCpuRateShare * step.gpu.host_giga_updates_per_second * kGiga *
                          (mode.fused ? 1 : kUnfusedCpuShare);
  return {.device =
              mode.fused && !step.survey.is_fused
                  ? static_cast<double>(traffic) / step.gpu.memory_gb_per_second * kFusedUpdateScale
                  : step.timeline.device_seconds(step.update_begin, step.end) *
                        share_of_update(packing, chunk),
          .cpu = static_cast<double>(chunk.trained_elements) / cpu_rate};
}

double gradient_pass_seconds(const Step& step, const Chunk& chunk, const Habits& habits) {
  const double copies = kCopiesPerGradientPass * habits.gradient_passes;
  return transfer_seconds_at_gb(copies * static_cast<double>(chunk.trained),
                                step.gpu.to_device_gb_per_second);
}

std::vector<ChunkOption> chunk_options(const Step& step, const Packing& packing, std::size_t index,
                                       const StateMode& mode, const Habits& habits) {
  const Chunk& chunk = packing.chunks[index];
  std::vector<ChunkOption> options;
  for (const bool weights : {false, true}) {
    if (weights && (mode.slots == 0 || chunk.pageable == 0)) continue;
    const auto add = [&](bool gradients, bool state, Updater updater) {
      price_chunk(step, packing, index, mode, habits,
                  options.emplace_back(weights, gradients, state, updater, Cost{}));
    };
    add(false, false, Updater::kGpu);
    if (!mode.streams || chunk.trained == 0) continue;
    if (chunk.state > 0) add(false, true, Updater::kGpu);
    if (!mode.moves_gradients) continue;
    if (!mode.in_backward) add(true, chunk.state > 0, Updater::kGpu);
    if (!mode.cpu_updates) continue;
    add(true, true, Updater::kCpu);
    // Overlapping needs the weights on the host: only their load can make the forward pass wait.
    if (weights && !mode.in_backward) add(true, true, Updater::kCpuOverlapped);
  }
  return options;
}

Cost shared_cost(const Step& step, const Packing& packing, const StateMode& mode) {
  Bytes visiting = 0;
  Bytes largest = 0;
  std::int64_t first_ready = step.update_begin;
  for (const Chunk& chunk : packing.chunks) {
    const bool gradients_visit = mode.moves_gradients && !mode.in_backward;
    if (!chunk.oversize)
      visiting = std::max(visiting, chunk.state + (gradients_visit ? chunk.trained : 0));
    if (mode.in_backward && chunk.ready_at >= 0)
      first_ready = std::min(first_ready, chunk.ready_at);
    largest = std::max(largest, chunk.trained);
  }
  // An optimizer that is not fused makes a temporary as large as the weights that it updates. When
  // chunks are updated in the backward pass, each chunk's option holds that temporary instead.
  return {.load{},
          .holds{{step.begin, step.end, mode.slots * packing.chunk_bytes},
                 {first_ready, step.end,
                  (mode.streams ? kVisitingChunks * visiting : 0) +
                      (mode.fused || mode.in_backward ? 0 : largest)}}};
}

std::vector<Hold> holds_besides_state(const Step& step, const Packing& packing) {
  const Trace& trace = step.timeline.trace();
  std::vector<Hold> holds(trace.allocations.size());
  for (std::size_t id = 0; id < holds.size(); ++id) {
    holds[id] = step.timeline.life_of(static_cast<std::int64_t>(id));
    if (step.survey.updates_separately &&
        trace.sites[trace.allocations[id].site].phase == Phase::kOptimizer)
      holds[id] = {};
  }
  for (const Chunk& chunk : packing.chunks) {
    for (const std::size_t index : chunk.parameters) {
      const SurveyParameter& parameter = step.survey.parameters[index];
      if (parameter.pageable && !chunk.oversize)
        holds.at(static_cast<std::size_t>(parameter.allocation)) = {};
      for (const std::int64_t allocation : parameter.state)
        holds.at(static_cast<std::size_t>(allocation)) = {};
      for (const auto& [event, allocation] : parameter.gradients) {
        if (allocation < 0) continue;
        Hold& hold = holds.at(static_cast<std::size_t>(allocation));
        hold.end = std::min(hold.end, event - 1);
      }
    }
  }
  return holds;
}

}  // namespace memplan::planner
