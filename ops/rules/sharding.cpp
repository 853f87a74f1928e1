// The copies with which FSDP packs and unpacks its buffers. Each kernel takes a table of 64-bit
// words: some for every tensor, and one for every thread block.
#include <algorithm>
#include <cmath>

#include "ops/rules/rules.h"

namespace memplan::rules {
namespace {

constexpr std::int64_t kThreadsPerBlock = 128;
constexpr Bytes kBytesPerThreadBlock = kThreadsPerBlock * 16;

std::int64_t pieces(std::int64_t whole, std::int64_t piece) {
  return round_up(whole, piece) / piece;
}

std::int64_t elements_after(const TensorSpec& tensor, std::int64_t dim) {
  return product(std::span(tensor.sizes).subspan(tensor.axis(dim) + 1));
}

void chunk_cat(Sketch& s) {
  const Value::List& tensors = s.argument(0).list();
  const std::int64_t dim = s.argument(1).integer();
  const DType from = tensors.at(0).tensor().dtype;
  const DType to = s.inferred(0).dtype;
  const bool has_fast_path =
      (from == to || (from == DType::kBF16 && to == DType::kF32)) &&
      std::ranges::all_of(tensors, [](const Value& each) { return each.tensor().is_contiguous(); });
  if (!has_fast_path) {
    unknown_temporaries(s);
    return;
  }
  s.outputs();
  std::int64_t words = 6 * std::ssize(tensors) + 2;
  for (const Value& each : tensors) {
    const std::int64_t rows = pieces(each.tensor().size(dim), s.argument(2).integer());
    words +=
        pieces(rows * elements_after(each.tensor(), dim) * item_bytes(to), kBytesPerThreadBlock);
  }
  s.scratch(8 * words);
}

void split_copy(Sketch& s) {
  s.no_results();
  const TensorSpec& whole = s.tensor(0);
  const std::int64_t dim = s.argument(2).integer();
  const bool has_fast_path =
      whole.is_dense() && whole.numel() > 0 &&
      std::ranges::all_of(s.argument(3).list(), [&](const Value& each) {
        return each.tensor().is_dense() && each.tensor().dtype == whole.dtype;
      });
  if (!has_fast_path) return;
  const Dims splits = s.argument(1).dims();
  const auto blocks_with = [&](std::int64_t rounds) {
    std::int64_t blocks = 0;
    for (const std::int64_t split : splits)
      blocks += pieces(split * whole.stride(dim) * item_bytes(whole.dtype),
                       kBytesPerThreadBlock * rounds);
    return blocks;
  };
  // The grid is limited to twice what the GPU runs at once, and thread blocks loop to cover the
  // rest.
  const GpuProfile& gpu = s.target().gpu;
  const std::int64_t slices = whole.numel() / (whole.size(dim) * elements_after(whole, dim));
  const std::int64_t loops =
      pieces(blocks_with(1) * slices,
             std::max<std::int64_t>(1, std::int64_t{gpu.multiprocessors} *
                                           gpu.threads_per_multiprocessor / kThreadsPerBlock * 2));
  const auto root = static_cast<std::int64_t>(std::ceil(std::sqrt(static_cast<double>(loops))));
  s.scratch(8 * (4 * std::ssize(splits) + 1 + blocks_with(pieces(loops, std::min(root, slices)))));
}

}  // namespace

void add_sharding(Table& table) {
  add(table, {"_chunk_cat"}, chunk_cat);
  add(table, {"split_with_sizes_copy.out"}, split_copy);
}

}  // namespace memplan::rules
