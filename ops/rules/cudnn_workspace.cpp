#include "ops/rules/cudnn_workspace.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <string_view>
#include <vector>

#include "ops/tensor_spec.h"

namespace memplan::rules {
namespace {

constexpr char kTable[] =  // NOLINT(modernize-avoid-c-arrays)
#include "convolutions.inc"
    ;

// How many of the nearest measurements decide the estimate, and how many its upper bound.
constexpr std::size_t kVoters = 5;
constexpr std::size_t kBounders = 16;
// Up to this much of a workspace is taken for counters and alignment, not a copy of a tensor.
constexpr Bytes kIncidental = 32 * kKiB;

using Position = std::array<float, 20>;

// A convolution's coordinates, for finding similar ones. They are scaled so that a distance of 1
// matters about as much as doubling the batch size.
Position position_of(const Convolution& c) {
  const auto log = [](std::int64_t value) { return std::log2(static_cast<float>(value)); };
  const auto is = [](bool holds, float weight) { return holds ? weight : 0.0F; };
  const std::int64_t alignment = 16 / std::min<Bytes>(item_bytes(c.dtype), 16);
  const std::int64_t pixels = product(c.output_size);
  return {is(c.dtype == DType::kF16, 0.5),
          is(c.choice == AlgorithmChoice::kDeterministic, 2),
          is(c.choice == AlgorithmChoice::kNoTf32, 8),
          is(c.groups > 1, 6),
          is(c.groups > 1 && c.groups == c.inputs, 6),
          is(c.input_size[0] > 1, 5),
          is(c.input_size[1] == 1, 2),
          is(product(c.kernel) == 1, 6),
          is(c.stride > 1, 5),
          is(c.dilation > 1, 2),
          is(c.inputs / c.groups % alignment != 0, 4),
          is(c.outputs / c.groups % alignment != 0, 4),
          is(product(c.input_size) % alignment != 0, 2),
          is(c.inputs % 64 != 0, 0.7F),
          log(c.kernel[2]) * 2,
          log(c.inputs) * 1.3F,
          log(c.outputs) * 1.3F,
          log(c.batch) * 0.4F,
          log(pixels) * 0.4F,
          log(c.batch * pixels) * 0.9F};
}

struct Row {
  Convolution convolution;
  Position position{};
  std::array<Bytes, 3> workspaces{};  // by pass; -1 if it was not measured
};

// Only measurements of the same kind are compared: others say nothing about this convolution.
std::size_t kind_of(const Convolution& c) {
  return (is_half(c.dtype) ? 1U : 0U) + (c.channels_last ? 2U : 0U) +
         (c.choice == AlgorithmChoice::kBenchmark ? 4U : 0U);
}

std::array<std::vector<Row>, 8> read_table() {
  std::string_view rest(kTable, sizeof(kTable) - 1);
  const auto next = [&] {
    std::int64_t value = 0;
    const char* end = std::from_chars(rest.data(), rest.data() + rest.size(), value).ptr;
    rest.remove_prefix(static_cast<std::size_t>(end - rest.data()) + 1);
    return value;
  };
  std::array<std::vector<Row>, 8> table;
  while (rest.starts_with('#')) rest.remove_prefix(rest.find('\n') + 1);
  while (!rest.empty()) {
    // A braced list is evaluated from left to right.
    const Convolution c{static_cast<DType>(next()),
                        next() != 0,
                        static_cast<AlgorithmChoice>(next()),
                        next(),
                        next(),
                        next(),
                        next(),
                        {next(), next(), next()},
                        {next(), next(), next()},
                        {next(), next(), next()},
                        next(),
                        next()};
    table.at(kind_of(c)).push_back({c, position_of(c), {next(), next(), next()}});
  }
  return table;
}

// The input, output and weights as cuDNN copies them: channels last, and padded to 16 bytes.
std::array<Bytes, 3> tensor_bytes(const Convolution& c) {
  const auto padded = [&](std::int64_t channels) {
    return round_up(channels * item_bytes(c.dtype), 16);
  };
  const Bytes output_channels = padded(c.outputs) / item_bytes(c.dtype);
  return {c.batch * product(c.input_size) * padded(c.inputs),
          c.batch * product(c.output_size) * padded(c.outputs),
          product(c.kernel) == 1
              ? 0
              : output_channels * product(c.kernel) * padded(c.inputs / c.groups)};
}

// A workspace is mostly copies of some of the three tensors. This finds which ones a measured
// convolution copied, and supposes that `wanted` copies the same and has the same remainder.
Bytes carry_over(const Convolution& measured, Bytes workspace, const Convolution& wanted,
                 ConvolutionPass pass) {
  const std::array from = tensor_bytes(measured);
  const std::array to = tensor_bytes(wanted);
  const auto sum = [](const std::array<Bytes, 3>& bytes, unsigned which) {
    return ((which & 1U) != 0 ? bytes[0] : 0) + ((which & 2U) != 0 ? bytes[1] : 0) +
           ((which & 4U) != 0 ? bytes[2] : 0);
  };
  const auto scaled = [](Bytes bytes, Bytes numerator, Bytes denominator) {
    return static_cast<Bytes>(
        std::min<double>(static_cast<double>(bytes) * static_cast<double>(numerator) /
                             static_cast<double>(denominator),
                         kMaxAllocation));
  };
  if (wanted.choice == AlgorithmChoice::kBenchmark)
    return scaled(workspace, sum(to, 7), sum(from, 7));
  if (workspace < kKiB) return workspace;
  for (const unsigned which : {7U, 3U, 5U, 6U, 1U, 2U}) {
    const Bytes rest = workspace - sum(from, which);
    if (0 <= rest && rest < std::min(kIncidental, workspace / 8)) return sum(to, which) + rest;
  }
  const bool aligned = measured.inputs % 8 == 0 && measured.outputs % 8 == 0;
  const unsigned which = workspace > sum(from, 7) && !(measured.channels_last && aligned) ? 7U : 0U;
  const Bytes rest = workspace - sum(from, which);
  // The rest is taken for the thread blocks' partial sums. There are about as many of those as
  // multiprocessors, so it stays the same. If it is too large to be that, it scales with the
  // tensors.
  const Bytes partial_sums = (pass == ConvolutionPass::kWeightGradient ? 80 : 40) * kMiB;
  return sum(to, which) + (rest > partial_sums ? scaled(rest, sum(to, 7), sum(from, 7)) : rest);
}

}  // namespace

WorkspaceEstimate estimate_workspace(const Convolution& convolution, ConvolutionPass pass) {
  static const auto table = read_table();
  const auto column = static_cast<std::size_t>(pass);
  const Position position = position_of(convolution);
  std::vector<std::pair<float, const Row*>> nearest;
  for (const Row& row : table.at(kind_of(convolution))) {
    if (row.workspaces.at(column) < 0) continue;
    if (row.convolution == convolution)
      return {row.workspaces.at(column), row.workspaces.at(column), true};
    float distance = 0;
    for (std::size_t i = 0; i < position.size(); ++i) {
      distance += (position[i] - row.position[i]) * (position[i] - row.position[i]);
    }
    nearest.emplace_back(distance, &row);
  }
  const std::size_t count = std::min(kBounders, nearest.size());
  std::partial_sort(nearest.begin(), nearest.begin() + static_cast<std::ptrdiff_t>(count),
                    nearest.end());

  const std::array tensors = tensor_bytes(convolution);
  WorkspaceEstimate estimate{.upper_bytes = tensors[0] + tensors[1] + tensors[2] + kIncidental};
  // The median of the nearest few, each weighted by its closeness.
  std::vector<std::pair<Bytes, float>> votes;
  float total = 0;
  for (std::size_t i = 0; i < count; ++i) {
    const auto& [distance, row] = nearest[i];
    const Bytes bytes = carry_over(row->convolution, row->workspaces.at(column), convolution, pass);
    estimate.upper_bytes = std::max(estimate.upper_bytes, bytes + bytes / 4);
    if (i < kVoters) total += votes.emplace_back(bytes, 1 / (distance + 0.05F)).second;
  }
  std::sort(votes.begin(), votes.end());
  float below = 0;
  for (const auto& [bytes, weight] : votes) {
    estimate.bytes = bytes;
    below += weight;
    if (2 * below >= total) break;
  }
  return estimate;
}

}  // namespace memplan::rules
