#include "planner/single_gpu/model_state.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <utility>

namespace memplan::planner {
namespace {

constexpr Bytes kAlignment = 512;

Phase phase_of(const Trace& trace, std::size_t op) { return trace.sites[trace.ops[op].site].phase; }

// The event, for each parameter.
std::vector<std::int64_t> first_uses(const Step& step) {
  const Trace& trace = step.timeline.trace();
  std::map<std::int64_t, std::int64_t> by_allocation;
  for (auto op = static_cast<std::size_t>(step.timeline.kernel_at(step.begin));
       std::cmp_less(op, step.timeline.kernel_at(step.end)); ++op) {
    if (phase_of(trace, op) != Phase::kForward) continue;
    for (const AllocationId id : operands_of(trace, op))
      by_allocation.try_emplace(id, trace.ops[op].event);
  }
  std::vector<std::int64_t> uses;
  for (const SurveyParameter& parameter : step.survey.parameters) {
    const auto found = by_allocation.find(parameter.allocation);
    uses.push_back(found == by_allocation.end() ? kUnlimited : found->second);
  }
  return uses;
}

std::vector<Chunk> fill(const Survey& survey, const std::vector<std::size_t>& order, Bytes size) {
  std::vector<Chunk> chunks;
  Bytes used = 0;
  for (const std::size_t index : order) {
    const SurveyParameter& parameter = survey.parameters[index];
    const Bytes bytes = parameter.pageable ? round_up(parameter.bytes, kAlignment) : 0;
    if (chunks.empty() || used + bytes > size ||
        survey.parameters[chunks.back().parameters[0]].model != parameter.model) {
      chunks.emplace_back().oversize = bytes > size;
      used = 0;
    }
    used += bytes;
    chunks.back().parameters.push_back(index);
    chunks.back().pageable += chunks.back().oversize ? 0 : bytes;
  }
  return chunks;
}

double update_seconds(const Step& step, const Packing& packing, const Chunk& chunk,
                      const StateMode& mode) {
  if (mode.fused && !step.survey.is_fused) {
    return static_cast<double>(3 * chunk.trained + 2 * chunk.state) /
           step.gpu.memory_gb_per_second * 1.2e-9;
  }
  Bytes trained = 1;
  for (const Chunk& each : packing.chunks) trained += each.trained;
  return step.timeline.device_seconds(step.update_begin, step.end) *
         static_cast<double>(chunk.trained) / static_cast<double>(trained);
}

// From when the chunk before it is ready, to when the one after it is.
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
      // A gradient that is zeroed rather than freed is there all along.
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

void price_cpu_update(const Step& step, const Chunk& chunk, const StateMode& mode,
                      ChunkOption& option) {
  // Beside the copies and the script's own thread, the CPU reaches about 70% of its rate.
  const double rate = 0.7 * step.gpu.host_giga_updates_per_second * (mode.fused ? 1e9 : 0.25e9);
  const double seconds = static_cast<double>(chunk.trained_elements) / rate;
  Period period = mode.in_backward ? Period::kBackward : Period::kUpdate;
  if (option.updater == Updater::kCpuOverlapped) period = Period::kForward;
  Load& load = option.cost.load;
  load.on(period, Lane::kCpu) += seconds;
  load.on(period, Lane::kCompute) += 0.1 * seconds;
  if (period == Period::kUpdate) return;
  // Its threads take the cores from the one that launches kernels.
  load.on(period, Lane::kPython) += 0.7 * seconds;
  // The part of the pass that the update can run beside.
  const double pass =
      step.timeline.device_seconds(step.begin, step.update_begin) * (mode.in_backward ? 2 : 1) / 3;
  const double beside = mode.in_backward
                            ? step.timeline.device_seconds(chunk.ready_at, step.update_begin)
                            : step.timeline.device_seconds(step.begin, chunk.needed_at);
  double scale = 1;
  for (const Lane lane : {Lane::kCpuInHalf, Lane::kCpuInQuarter, Lane::kCpuInEighth}) {
    scale *= 2;
    // Slack of a quarter on each bound covers the chunks that lie just beyond it.
    if (beside < 1.25 * pass / scale) load.on(period, lane) += scale * seconds;
  }
  // What does not fit into that part is waited for.
  const double copies =
      2 * static_cast<double>(chunk.trained) / step.gpu.to_device_gb_per_second * 1e-9;
  for (const Lane lane : {Lane::kCompute, Lane::kPython})
    load.on(Period::kUpdate, lane) += std::max(0.0, seconds + copies - beside);
}

void price(const Step& step, const Packing& packing, std::size_t index, const StateMode& mode,
           const Habits& habits, ChunkOption& option) {
  const Chunk& chunk = packing.chunks[index];
  const GpuProfile& gpu = step.gpu;
  const Period period = mode.in_backward ? Period::kBackward : Period::kUpdate;
  Cost& cost = option.cost;
  const Bytes resident =
      (option.weights_on_host ? 0 : chunk.pageable) + (option.state_on_host ? 0 : chunk.state);
  cost.holds.push_back({step.begin, step.end, resident});
  hold_gradients(step, packing, chunk, mode, option);

  if (option.weights_on_host) {
    const auto passes = std::max<std::int64_t>(
        1, std::ranges::count_if(step.survey.runs, [&](const SectionRun& run) {
          return run.is_last && step.contains(run.begin);
        }));
    cost.host_bytes += packing.chunk_bytes;
    // Compute waits for every load, and a few of them are late even on a link with time to spare.
    const double loading =
        static_cast<double>(passes * packing.chunk_bytes) / gpu.to_device_gb_per_second * 1e-9;
    for (const Period pass : {Period::kForward, Period::kBackward})
      cost.load.on(pass, Lane::kCompute) += 0.06 * loading;
    for (const Period pass : {Period::kForward, Period::kBackward})
      cost.copy(pass, passes * packing.chunk_bytes, 0, gpu);
    if (chunk.trained > 0 && !option.cpu_update())
      cost.copy(period, mode.in_backward ? 0 : packing.chunk_bytes, packing.chunk_bytes, gpu);
  }
  const auto tensors = static_cast<double>(chunk.parameters.size());
  if (option.weights_on_host) {
    const auto weights = std::ranges::count_if(
        chunk.parameters, [&](std::size_t i) { return step.survey.parameters[i].pageable; });
    for (const Period pass : {Period::kForward, Period::kBackward})
      cost.load.on(pass, Lane::kPython) +=
          step.on_host(python::kPageWeight) * static_cast<double>(weights);
  }
  if (chunk.trained == 0) return;
  const double copies = (option.cpu_update()    ? 2
                         : option.state_on_host ? 4
                                                : 0) +
                        (option.gradients_on_host ? 2 : 0);
  cost.load.on(period, Lane::kPython) += step.on_host(
      python::kUpdateChunk + tensors * (python::kUpdateTensor + copies * python::kCopy));
  if (option.gradients_on_host) {
    cost.host_bytes += chunk.trained;
    cost.copy(Period::kBackward, 0, chunk.trained, gpu);
    if (!option.cpu_update()) cost.copy(period, chunk.trained, 0, gpu);
    // Each pass of the script's own brings the gradient back, and most return it too.
    const double passes = mode.in_backward ? 0 : 1.6 * habits.gradient_passes;
    for (const Lane lane : {Lane::kCompute, Lane::kToDevice, Lane::kToHost, Lane::kBothWays,
                            Lane::kCpu, Lane::kPython}) {
      cost.load.on(Period::kUpdate, lane) +=
          passes * static_cast<double>(chunk.trained) / gpu.to_device_gb_per_second * 1e-9;
    }
  }
  cost.host_bytes += option.state_on_host ? chunk.state : 0;
  // The last chunk to be ready has no work left to hide behind.
  const bool is_tail = mode.in_backward && around(step, packing, chunk, 0).end == step.end;
  if (option.cpu_update()) {
    cost.host_bytes += option.weights_on_host ? 0 : chunk.trained;
    cost.copy(period, option.weights_on_host ? 0 : chunk.trained, 0, gpu);
    price_cpu_update(step, chunk, mode, option);
    return;
  }
  cost.load.on(period, Lane::kCompute) += update_seconds(step, packing, chunk, mode);
  if (mode.in_backward && !mode.fused)
    cost.holds.push_back({chunk.ready_at - 1, chunk.ready_at + 1, chunk.trained});
  if (option.state_on_host) {
    cost.copy(period, chunk.state, is_tail ? 0 : chunk.state, gpu);
    if (is_tail) cost.copy(Period::kUpdate, 0, chunk.state, gpu);
    // State is fetched one chunk ahead, so only the work since the last chunk hides it, and never
    // wholly. It hides best when such chunks are spread evenly, so ties go that way.
    const double copying =
        2 * static_cast<double>(chunk.state) / gpu.both_ways_gb_per_second * 1e-9;
    const double cover =
        step.timeline.device_seconds(around(step, packing, chunk, 0).begin, chunk.ready_at);
    const double spread = std::fmod(static_cast<double>(index) * 0.6180339887, 1);
    cost.load.on(period, Lane::kCompute) +=
        std::max((0.3 + 0.05 * spread) * copying, copying - cover);
  }
  if (chunk.oversize && (option.state_on_host || option.gradients_on_host)) {
    const Bytes visiting =
        (option.state_on_host ? chunk.state : 0) + (option.gradients_on_host ? chunk.trained : 0);
    cost.holds.push_back(mode.in_backward ? around(step, packing, chunk, visiting)
                                          : Hold{step.update_begin, step.end, visiting});
  }
}

}  // namespace

Habits habits_of(const Step& step) {
  const Trace& trace = step.timeline.trace();
  std::vector<bool> is_weight(trace.allocations.size());
  // Before that, it is a result like any other.
  std::vector<std::int64_t> gradient_from(is_weight.size(), kUnlimited);
  std::int64_t gradients = 0;
  std::int64_t accumulations = 0;
  for (const SurveyParameter& parameter : step.survey.parameters) {
    if (parameter.allocation >= 0 && !parameter.gradients.empty())
      is_weight.at(static_cast<std::size_t>(parameter.allocation)) = true;
    gradients += parameter.gradients.empty() ? 0 : 1;
    for (const auto& [event, allocation] : parameter.gradients) {
      if (allocation >= 0) {
        std::int64_t& from = gradient_from.at(static_cast<std::size_t>(allocation));
        from = std::min(from, event);
      }
      accumulations += step.contains(event) ? 1 : 0;
    }
  }
  Habits habits{.leaves_gradients_alone = step.survey.steady_schedule};
  std::int64_t touches = 0;
  bool pending = false;
  bool started = false;
  for (std::size_t op = 0; op < trace.ops.size(); ++op) {
    const Phase phase = phase_of(trace, op);
    const auto event = static_cast<std::int64_t>(trace.ops[op].event);
    if (phase == Phase::kBackward || phase == Phase::kOptimizer)
      pending = phase == Phase::kBackward;
    started = started || pending;
    if (!started || (phase != Phase::kOther && phase != Phase::kForward)) continue;
    const std::string& name = trace.texts[trace.sites[trace.ops[op].site].op];
    for (const AllocationId id : operands_of(trace, op)) {
      const bool reads_gradient =
          event >= gradient_from[id] && (pending || !name.ends_with("zero_"));
      if (reads_gradient || (is_weight[id] && pending)) habits.leaves_gradients_alone = false;
      if (is_weight[id] && phase == Phase::kOther) habits.leaves_weights_alone = false;
      touches += reads_gradient && step.contains(event) ? 1 : 0;
    }
  }
  habits.gradient_passes = static_cast<double>(touches + accumulations - gradients) /
                           static_cast<double>(std::max<std::int64_t>(gradients, 1));
  habits.gradient_passes = std::max(0.0, habits.gradient_passes);
  return habits;
}

Packing pack(const Step& step) {
  const Survey& survey = step.survey;
  std::vector<Bytes> sizes{kAlignment};
  for (const SurveyParameter& parameter : survey.parameters) {
    if (parameter.pageable) sizes.push_back(round_up(parameter.bytes, kAlignment));
  }
  std::ranges::sort(sizes);
  const Bytes all = std::reduce(sizes.begin(), sizes.end());
  const Bytes usual = *std::prev(std::ranges::upper_bound(sizes, 3 * sizes[sizes.size() * 9 / 10]));
  const Bytes least = std::max(usual, std::min(all / 64, 256 * kMiB));

  const std::vector<std::int64_t> uses = first_uses(step);
  std::vector<std::size_t> order(uses.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t i) { return uses[i]; });
  Packing best;
  double least_cost = HUGE_VAL;
  for (Bytes sixty_fourths = 64; sixty_fourths <= 160; ++sixty_fourths) {
    std::vector<Chunk> chunks =
        fill(survey, order, round_up(least * sixty_fourths / 64, kAlignment));
    const Bytes size =
        std::max(kAlignment, std::ranges::max(chunks, {}, &Chunk::pageable).pageable);
    // Waste is copied with every chunk, and a few slots are paid for in full.
    const auto cost = static_cast<double>(size) *
                      static_cast<double>(3 + std::ranges::count_if(chunks, &Chunk::pageable));
    if (cost >= least_cost) continue;
    least_cost = cost;
    best = {size, std::move(chunks)};
  }
  for (Chunk& chunk : best.chunks) {
    chunk.needed_at = std::min(uses[chunk.parameters.front()], step.update_begin);
    for (const std::size_t index : chunk.parameters) {
      const SurveyParameter& parameter = survey.parameters[index];
      const auto ready = std::ranges::find_if(
          parameter.gradients, [&](const auto& each) { return step.contains(each.event); });
      if (ready != parameter.gradients.end())
        chunk.ready_at = std::max(chunk.ready_at, ready->event);
      if (parameter.gradients.empty()) continue;
      chunk.trained += parameter.bytes;
      chunk.trained_elements += parameter.elements;
      for (const std::int64_t allocation : parameter.state)
        chunk.state += step.timeline.life_of(allocation).bytes;
    }
  }
  return best;
}

std::vector<ChunkOption> chunk_options(const Step& step, const Packing& packing, std::size_t index,
                                       const StateMode& mode, const Habits& habits) {
  const Chunk& chunk = packing.chunks[index];
  std::vector<ChunkOption> options;
  for (const bool weights : {false, true}) {
    if (weights && (mode.slots == 0 || chunk.pageable == 0)) continue;
    const auto add = [&](bool gradients, bool state, Updater updater) {
      price(step, packing, index, mode, habits,
            options.emplace_back(weights, gradients, state, updater, Cost{}));
    };
    add(false, false, Updater::kGpu);
    if (!mode.streams || chunk.trained == 0) continue;
    if (chunk.state > 0) add(false, true, Updater::kGpu);
    if (!mode.in_backward) add(true, chunk.state > 0, Updater::kGpu);
    if (!mode.cpu_updates) continue;
    add(true, true, Updater::kCpu);
    // Only a weight on the host can make its next user wait.
    if (weights && !mode.in_backward) add(true, true, Updater::kCpuOverlapped);
  }
  return options;
}

Cost shared_cost(const Step& step, const Packing& packing, const StateMode& mode) {
  Bytes visiting = 0;
  Bytes largest = 0;
  std::int64_t first_ready = step.update_begin;
  for (const Chunk& chunk : packing.chunks) {
    if (!chunk.oversize)
      visiting = std::max(visiting, chunk.state + (mode.in_backward ? 0 : chunk.trained));
    if (mode.in_backward && chunk.ready_at >= 0)
      first_ready = std::min(first_ready, chunk.ready_at);
    largest = std::max(largest, chunk.trained);
  }
  // An optimizer that is not fused makes a temporary of the size of what it updates. In the
  // backward pass, that is each chunk's own cost.
  return {
      .load{},
      .holds{{step.begin, step.end, mode.slots * packing.chunk_bytes},
             {first_ready, step.end,
              (mode.streams ? 2 * visiting : 0) + (mode.fused || mode.in_backward ? 0 : largest)}}};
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
