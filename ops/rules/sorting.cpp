// Sorts, selections and scans.
#include <bit>
#include <cmath>

#include "ops/rules/cub.h"
#include "ops/rules/rules.h"

namespace memplan::rules {
namespace {

// Rows up to this long are sorted in shared memory.
constexpr std::int64_t kShortRow = 4096;

std::int64_t row_length(const TensorSpec& t, const Value& dim) {
  return t.rank() == 0 ? 1 : t.size(dim.integer());
}

void sort_long_rows(Sketch& s, std::int64_t rows, std::int64_t length, Bytes key) {
  const std::int64_t count = rows * length;
  if (rows == 1 || length >= 1'000'000) {
    const Buffer positions = s.temporary(8 * length);
    for (std::int64_t row = 0; row < rows; ++row)
      s.scratch(cub::radix_sort(length, key, 8, 8 * key));
  } else if (rows < 128) {
    // Sorts all the keys together, and then sorts the outcome by row.
    const Buffer labels = s.temporary(8 * count);
    const Buffer sorted_labels = s.temporary(8 * count);
    {
      const Buffer sorted_keys = s.temporary(key * count);
      s.scratch(cub::radix_sort(count, key, 8, 8 * key));
    }
    s.scratch(cub::radix_sort(count, 8, 0, 8));
  } else {
    const Buffer positions = s.temporary(8 * count);
    s.scratch(cub::part(key * count) + cub::part(8 * count) + cub::kSlack);
  }
}

void sort(Sketch& s) {
  s.outputs();
  const TensorSpec& input = s.tensor(0);
  const std::int64_t length = row_length(input, s.argument(2));
  if (length <= kShortRow || input.numel() == 0) {
    if (input.rank() > 0 && input.numel() > 0) arange(s, length).reset();
    return;
  }
  const std::int64_t dim = s.argument(2).integer();
  const Buffer keys = s.copy_if(!input.is_dense() || input.stride(dim) != 1, input);
  const bool copies_results = s.inferred(0).stride(dim) != 1;
  const Buffer values = s.copy_if(copies_results, input);
  const Buffer indices = s.copy_if(copies_results, input.like(DType::kI64));
  sort_long_rows(s, input.numel() / length, length, item_bytes(input.dtype));
}

// The length from which a row is split among several thread blocks.
std::int64_t shared_row_length(std::int64_t rows) {
  constexpr auto kUpTo = std::to_array<std::pair<std::int64_t, std::int64_t>>(
      {{20, 20000}, {40, 10000}, {80, 8000}, {199, 5000}, {799, 3000}, {4000, 800}});
  for (const auto& [most_rows, length] : kUpTo) {
    if (rows <= most_rows) return length;
  }
  return 400;
}

// Radix selection, with a histogram of 256 digits for each thread block.
void select_across_blocks(Sketch& s, std::int64_t rows, std::int64_t length, Bytes item) {
  const std::int64_t resident_threads = std::int64_t{6} * 256 * s.target().gpu.multiprocessors;
  const std::int64_t per_thread =
      std::clamp<std::int64_t>(ceil_div(rows * length, resident_threads), 4, 64);
  const std::int64_t blocks = rows * ceil_div(length, 256 * per_thread);
  const std::array buffers{s.temporary(rows * item),
                           s.temporary(8 * rows),
                           s.temporary(2 * rows * std::max<Bytes>(item, 4)),
                           s.temporary(512 * blocks),
                           s.temporary(1024 * rows),
                           s.temporary(4 * blocks),
                           s.temporary(4 * blocks)};
  const std::int64_t tiles = ceil_div(blocks, 1536);
  for (int scan = 0; scan < 2; ++scan) s.scratch(cub::tile_state(tiles, 8));
}

void topk(Sketch& s) {
  s.outputs();
  const TensorSpec& input = s.tensor(0);
  const std::int64_t kept = s.argument(1).integer();
  const std::int64_t length = row_length(input, s.argument(2));
  if (kept == 0 || input.numel() == 0) return;
  const std::int64_t rows = input.numel() / length;
  {
    const Packed packed(s, {0});
    if (length >= shared_row_length(rows))
      select_across_blocks(s, rows, length, item_bytes(input.dtype));
  }
  if (s.argument(4).flag() && kept > kShortRow) {
    s.estimate(3 * rows * kept * (item_bytes(input.dtype) + 8),
               6 * rows * kept * (item_bytes(input.dtype) + 8))
        .reset();
  }
}

template <bool is_sum>
void scan(Sketch& s) {
  s.outputs();
  const TensorSpec& input = s.tensor(0);
  const DType dtype = s.inferred(0).dtype;
  if (input.rank() == 0 || input.numel() == 0) return;
  const bool cast = dtype != input.dtype;
  const Buffer converted = s.copy_if(cast, input.like(dtype));
  const Buffer packed = s.contiguous(cast ? input.like(dtype) : input);
  if (input.numel() != row_length(input, s.argument(1))) return;
  if (is_sum && s.flags().deterministic && is_floating(dtype)) {
    const std::int64_t blocks = ceil_div(input.numel(), 8192);
    s.scratch(item_bytes(dtype) * std::min<std::int64_t>(blocks, s.target().gpu.multiprocessors));
  } else {
    s.scratch(cub::scan(input.numel(), item_bytes(dtype), is_sum));
  }
}

void log_sum_exp_scan(Sketch& s) {
  const TensorSpec& input = s.tensor(0);
  s.output(0, input.packed());
  const Packed packed(s, {0});
  if (input.rank() > 0 && input.numel() == row_length(input, s.argument(1)))
    s.scratch(cub::scan(input.numel(), item_bytes(input.dtype), false));
}

void running_extreme(Sketch& s) {
  s.no_results();
  const Packed packed(s, {0});
}

void select_along_rows(Sketch& s) {
  const Packed packed(s, {0});
  s.outputs();
}

void search_sorted(Sketch& s) {
  const bool has_sorter = s.tensor(5).defined();
  has_sorter ? unknown_temporaries(s) : results_then_packed<1, 0>(s);
}

// Sorts everything, and takes the middle.
void median(Sketch& s) {
  const TensorSpec& input = s.tensor(0);
  const Buffer flat = s.copy_if(input.rank() > 1 && !input.is_contiguous(), input);
  const Bytes pairs = input.bytes() + 8 * input.numel();
  s.estimate(2 * pairs + 8 * input.numel(), 4 * pairs + kMiB).reset();
}

// The kernel makes normalised copies of the distribution, or noise of the same size.
void multinomial(Sketch& s) {
  s.outputs();
  const Bytes bytes = s.tensor(0).bytes();
  s.estimate((s.argument(1).integer() > 1 ? 3 : 2) * bytes, 4 * bytes + kMiB).reset();
}

// Sorts random keys, with enough bits that nine times in ten no two are equal.
void random_permutation(Sketch& s) {
  s.outputs();
  const std::int64_t count = s.argument(0).integer();
  if (count == 0) return;
  const auto n = static_cast<double>(count);
  const auto bits = std::min<std::int64_t>(
      64, std::llround(std::ceil(std::log2(n - (6 * n * n + 1) / (12 * std::log(0.9))))));
  const Bytes key = bits <= 32 ? 4 : 8;
  const Bytes value = item_bytes(s.inferred(0).dtype);
  s.scratch(value);
  const std::array buffers{arange(s, count, value), s.temporary(count * key),
                           s.temporary(count * key)};
  s.scratch(cub::radix_sort(count, key, value, bits));
}

// Counts, then selects.
void nonzero(Sketch& s) {
  const std::int64_t count = s.tensor(0).numel();
  const Packed packed(s, {0});
  const Buffer total = s.temporary(count > 0 ? 4 : 0);
  if (count > 0)
    s.scratch(count <= 4096 ? 1
                            : cub::part(Bytes{160} * s.target().gpu.multiprocessors) + cub::kSlack);
  s.outputs();
  if (count > 0 && s.tensor(0).rank() > 0) s.scratch(cub::tile_state(ceil_div(count, 4224), 4));
}

}  // namespace

void add_sorting(Table& table) {
  add(table, {"sort.stable", "sort.values_stable"}, sort);
  add(table, {"topk"}, topk);
  add(table, {"cumsum", "cumsum_"}, scan<true>);
  add(table, {"cumprod", "cumprod_"}, scan<false>);
  add(table, {"_logcumsumexp"}, log_sum_exp_scan);
  add(table, {"_cummax_helper", "_cummin_helper"}, running_extreme);
  add(table, {"kthvalue.values", "median.dim_values", "nanmedian.dim_values"}, select_along_rows);
  add(table, {"median", "nanmedian"}, median);
  add(table, {"multinomial"}, multinomial);
  add(table, {"bucketize.Tensor"}, results_then_packed<0, 1>);
  add(table, {"searchsorted.Tensor"}, search_sorted);
  add(table, {"randperm"}, random_permutation);
  add(table, {"nonzero"}, nonzero);
}

}  // namespace memplan::rules
