// Embeddings and embedding bags.
#include "ops/rules/cub.h"
#include "ops/rules/rules.h"

namespace memplan::rules {
namespace {

// Up to this many indices, the backward pass uses one kernel that needs no sort.
constexpr std::int64_t kFewIndices = 3072;
constexpr std::int64_t kMaxMode = 2;

// Sorts the indices, then sums each run of equal ones in pieces of ten rows.
void sum_sorted_rows(Sketch& s, const TensorSpec& table, bool by_frequency, bool may_be_atomic) {
  const TensorSpec& indices = s.tensor(1);
  const std::int64_t count = indices.numel();
  const std::int64_t width = table.size(1);
  const Bytes index = item_bytes(indices.dtype);
  const Buffer sorted = s.copy(indices);
  const Buffer positions = s.copy(indices);
  {
    const Buffer range = arange(s, count, index);
    s.scratch(cub::radix_sort(count, index, index, 8 * index));
  }
  const Buffer frequencies =
      by_frequency ? s.estimate(count * index, 2 * count * index + kMiB) : Buffer();
  s.output(0, table);
  const Buffer run_starts = s.copy(indices);
  const Buffer run_count = s.temporary(8);
  {
    const Buffer distinct = s.copy(indices);
    s.scratch(cub::unique_by_key(count));
  }
  const std::int64_t runs = std::min(count, table.size(0));
  const std::int64_t pieces = count / 10 + runs;
  const Buffer pieces_per_run = s.temporary(runs * index);
  const Buffer first_pieces = s.temporary(runs * index);
  s.scratch(cub::scan(runs, index, false));
  const Buffer piece_count = s.temporary(8);
  const Buffer piece_starts = s.temporary(pieces * index);
  const Bytes row = width * item_bytes(accumulator(table.dtype));
  // If the runs are long and too few to fill the GPU, they are added atomically into the table.
  const bool atomic =
      may_be_atomic && pieces > 4 * runs &&
      runs * ceil_div(width, 1024) < std::int64_t{4} * s.target().gpu.multiprocessors;
  const Buffer sums_or_owners = s.temporary(pieces * (atomic ? index : row));
  if (atomic && is_half(table.dtype)) s.scratch(table.size(0) * row);
}

TensorSpec table_gradient(const Sketch& s, std::size_t rows_argument) {
  return TensorSpec::contiguous(s.tensor(0).dtype,
                                {s.argument(rows_argument).integer(), s.tensor(0).size(-1)});
}

void embedding_backward(Sketch& s) {
  const bool by_frequency = s.argument(4).flag();
  const Packed packed(s, {1, 0});
  if (s.tensor(1).numel() <= kFewIndices && !by_frequency) {
    s.output(0, table_gradient(s, 2));
  } else {
    sum_sorted_rows(s, table_gradient(s, 2), by_frequency, !s.flags().deterministic);
  }
}

void bag(Sketch& s) {
  const TensorSpec& table = s.tensor(0);
  const DType index = s.tensor(1).dtype;
  const std::int64_t offsets = s.tensor(2).numel();
  const Dims sizes{offsets - (s.argument(7).flag() ? 1 : 0), table.size(1)};
  s.output(2, TensorSpec::contiguous(index, {offsets}));
  s.output(1, TensorSpec::contiguous(index, {s.tensor(1).size(0)}));
  s.output(0, TensorSpec::contiguous(table.dtype, sizes));
  s.output(3, TensorSpec::contiguous(index, s.argument(4).integer() == kMaxMode ? sizes : Dims{0}));
}

void bag_backward(Sketch& s) {
  const Packed gradient(s, {0});
  if (s.argument(8).integer() == kMaxMode || s.tensor(1).numel() == 0) {
    s.output(0, table_gradient(s, 6));
  } else {
    sum_sorted_rows(s, table_gradient(s, 6), s.argument(7).flag(), false);
  }
}

}  // namespace

void add_embedding(Table& table) {
  add(table, {"embedding_dense_backward"}, embedding_backward);
  add(table, {"_embedding_bag", "_embedding_bag_forward_only"}, bag);
  add(table, {"_embedding_bag_backward"}, bag_backward);
  add(table, {"_embedding_bag_per_sample_weights_backward"}, results_only);
}

}  // namespace memplan::rules
