#include "planner/single_gpu/packing.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <utility>

namespace memplan::planner {
namespace {

// Each weight in a chunk starts at a multiple of this, as a block of PyTorch's allocator does.
constexpr Bytes kWeightAlignment = 512;
// A weight is an outlier if it is over this many times the size at this percentile. An outlier,
// such as a large embedding, does not force every chunk to be as large as it is.
constexpr Bytes kOutlierFactor = 3;
constexpr std::size_t kOutlierPercentile = 90;
// No larger size is aimed at, since each slot takes a whole chunk's worth of the GPU's memory.
constexpr Bytes kLargestAimedChunk = 256 * kMiB;
// The sizes tried are 64/64 to 160/64 of the least, to find one that the weights fill well.
constexpr Bytes kSizeDivisions = 64;
constexpr Bytes kMostSizeDivisions = 160;
// A weight of this size fills a chunk even if it cannot leave the GPU, since its state can.
constexpr Bytes kSmallestCounted = 64 * kKiB;
// The number of slots that is assumed when sizes are compared.
constexpr std::ptrdiff_t kAssumedSlots = 3;

// For each parameter, the event at which the step's forward pass first uses it, or kUnlimited.
std::vector<std::int64_t> first_uses(const Step& step) {
  const Trace& trace = step.timeline.trace();
  std::map<std::int64_t, std::int64_t> by_allocation;
  for (auto op = static_cast<std::size_t>(step.timeline.kernel_at(step.begin));
       std::cmp_less(op, step.timeline.kernel_at(step.end)); ++op) {
    if (step.timeline.phase_of(op) != Phase::kForward) continue;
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

Bytes room_for(const SurveyParameter& parameter) {
  const bool counts =
      parameter.pageable || (parameter.bytes >= kSmallestCounted && !parameter.gradients.empty());
  return counts ? round_up(parameter.bytes, kWeightAlignment) : 0;
}

// Puts the parameters, in this order, into chunks of at most `size`. Two models never share one.
std::vector<Chunk> fill_chunks(const Survey& survey, const std::vector<std::size_t>& order,
                               Bytes size) {
  std::vector<Chunk> chunks;
  Bytes used = 0;
  for (const std::size_t index : order) {
    const SurveyParameter& parameter = survey.parameters[index];
    const Bytes bytes = room_for(parameter);
    if (chunks.empty() || used + bytes > size ||
        survey.parameters[chunks.back().parameters[0]].model != parameter.model) {
      chunks.emplace_back().oversize = bytes > size;
      used = 0;
    }
    used += bytes;
    chunks.back().parameters.push_back(index);
    if (chunks.back().oversize) continue;
    chunks.back().filled += bytes;
    if (parameter.pageable) chunks.back().pageable += bytes;
  }
  return chunks;
}

}  // namespace

Packing pack(const Step& step, Bytes chunks_aimed_at) {
  const Survey& survey = step.survey;
  std::vector<Bytes> sizes{kWeightAlignment};
  for (const SurveyParameter& parameter : survey.parameters) {
    if (const Bytes room = room_for(parameter); room > 0) sizes.push_back(room);
  }
  std::ranges::sort(sizes);
  const Bytes all = std::reduce(sizes.begin(), sizes.end());
  const Bytes usual = *std::prev(std::ranges::upper_bound(
      sizes, kOutlierFactor * sizes[sizes.size() * kOutlierPercentile / 100]));
  const Bytes least = std::max(usual, std::min(all / chunks_aimed_at, kLargestAimedChunk));

  const std::vector<std::int64_t> uses = first_uses(step);
  std::vector<std::size_t> order(uses.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t i) { return uses[i]; });
  Packing best;
  double least_cost = HUGE_VAL;
  for (Bytes divisions = kSizeDivisions; divisions <= kMostSizeDivisions; ++divisions) {
    std::vector<Chunk> chunks =
        fill_chunks(survey, order, round_up(least * divisions / kSizeDivisions, kWeightAlignment));
    const Bytes size =
        std::max(kWeightAlignment, std::ranges::max(chunks, {}, &Chunk::filled).filled);
    // Each chunk is copied whole, with its unused room, and each slot takes a whole chunk's memory.
    const auto cost =
        static_cast<double>(size) *
        static_cast<double>(kAssumedSlots + std::ranges::count_if(chunks, &Chunk::filled));
    if (cost >= least_cost) continue;
    least_cost = cost;
    best = {size, std::move(chunks)};
  }
  for (std::size_t number = 0; number < best.chunks.size(); ++number) {
    Chunk& chunk = best.chunks[number];
    for (const std::size_t index : chunk.parameters) {
      const SurveyParameter& parameter = survey.parameters[index];
      if (parameter.pageable && !chunk.oversize)
        best.pageable_chunk_of[static_cast<AllocationId>(parameter.allocation)] = number;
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

}  // namespace memplan::planner
