// Embeddings, advanced indexing, gathers and scatters.
#include <bit>

#include "ops/rules/cub.h"
#include "ops/rules/rules.h"

namespace memplan::rules {
namespace {

// Few enough for one kernel that needs no sort.
constexpr std::int64_t kFewIndices = 3072;

// Sorts the indices, then sums each run of equal ones in pieces of ten rows.
void embedding_backward(Sketch& s) {
  const TensorSpec& gradient = s.tensor(0);
  const TensorSpec& indices = s.tensor(1);
  const std::int64_t count = indices.numel();
  const std::int64_t width = gradient.size(-1);
  const Bytes index = item_bytes(indices.dtype);
  const TensorSpec table = TensorSpec::contiguous(gradient.dtype, {s.argument(2).integer(), width});
  const bool by_frequency = s.argument(4).flag();
  const Packed packed(s, {1, 0});
  if (count <= kFewIndices && !by_frequency) {
    s.output(0, table);
    return;
  }
  const Buffer sorted = s.copy(indices);
  const Buffer positions = s.copy(indices);
  {
    const Buffer range = s.copy(indices);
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
  s.scratch(cub::scan(runs, index));
  const Buffer piece_count = s.temporary(8);
  const Buffer piece_starts = s.temporary(pieces * index);
  const Bytes row = width * item_bytes(accumulator(gradient.dtype));
  // Long runs that could not fill the GPU are added straight into the table.
  const bool atomic =
      !s.flags().deterministic && pieces > 4 * runs &&
      runs * ceil_div(width, 1024) < std::int64_t{4} * s.target().gpu.multiprocessors;
  const Buffer sums_or_owners = s.temporary(pieces * (atomic ? index : row));
  if (atomic && is_half(gradient.dtype)) s.scratch(table.size(0) * row);
}

// The defined tensors of an index list, and the shape to which they broadcast.
struct Indices {
  explicit Indices(const Value& list) {
    for (std::size_t dim = 0; dim < list.list().size(); ++dim) {
      const TensorSpec& index = list.list()[dim].tensor();
      if (!index.defined()) continue;
      tensors.push_back(index);
      dims.push_back(static_cast<std::int64_t>(dim));
      if (sizes.size() < index.sizes.size())
        sizes.insert(sizes.begin(), index.sizes.size() - sizes.size(), 1);
      for (std::int64_t i = 1; i <= index.rank(); ++i) {
        if (index.size(-i) != 1) *(sizes.end() - i) = index.size(-i);
      }
    }
  }

  [[nodiscard]] TensorSpec expanded(const TensorSpec& index) const {
    TensorSpec view = index;
    view.sizes = sizes;
    view.strides.assign(sizes.size(), 0);
    for (std::int64_t i = 1; i <= index.rank(); ++i) {
      if (index.size(-i) > 1) *(view.strides.end() - i) = index.stride(-i);
    }
    return view;
  }

  [[nodiscard]] Bytes bytes() const { return 8 * product(sizes); }

  std::vector<TensorSpec> tensors;
  Dims dims;
  Dims sizes;
};

// The kernel reads every index through one set of strides, as 64-bit integers.
void through_common_strides(Sketch& s) {
  const Indices indices(s.argument(1));
  const bool alike =
      std::all_of(indices.tensors.begin(), indices.tensors.end(), [&](const TensorSpec& index) {
        return indices.expanded(index).strides == indices.expanded(indices.tensors[0]).strides;
      });
  std::vector<Buffer> copies;
  for (const TensorSpec& index : indices.tensors) {
    const bool copied =
        index.dtype != DType::kI64 || (!alike && !indices.expanded(index).is_contiguous());
    copies.push_back(s.temporary(copied ? indices.bytes() : 0));
  }
  s.outputs();
  while (!copies.empty()) copies.pop_back();
}

// To accumulate, it folds the indices into one and sorts it.
void index_put(Sketch& s) {
  if (!s.argument(3).flag() && !s.flags().deterministic) {
    through_common_strides(s);
    return;
  }
  s.outputs();
  const TensorSpec& self = s.tensor(0);
  const Indices indices(s.argument(1));
  const Buffer packed_self = s.contiguous(self);
  Buffer folded;
  std::int64_t slices = 1;
  for (std::size_t i = 0; i < indices.tensors.size(); ++i) {
    // Checks the largest and the smallest index.
    for (int bound = 0; bound < 2 && !s.argument(4).flag(); ++bound) {
      const Buffer extreme = s.temporary(8);
      s.contiguous(indices.expanded(indices.tensors[i])).reset();
      s.scratch(1);
    }
    Buffer wrapped = s.temporary(indices.bytes());
    Buffer scaled = s.temporary(indices.bytes());
    wrapped.reset();
    if (i == 0) folded = std::move(scaled);
    slices *= self.size(indices.dims[i]);
  }
  if (slices == 0 || indices.dims.empty()) return;
  const TensorSpec& values = s.tensor(2);
  const std::int64_t written = self.numel() / slices * product(indices.sizes);
  const Buffer packed_values = s.temporary(
      values.numel() == written && values.is_contiguous() ? 0 : written * item_bytes(self.dtype));
  const Buffer sorted = s.temporary(indices.bytes());
  const Buffer positions = s.temporary(indices.bytes());
  const Buffer range = s.temporary(indices.bytes());
  const auto largest =
      product(std::span(self.sizes).first(static_cast<std::size_t>(indices.dims.back()) + 1)) - 1;
  const auto bits =
      static_cast<std::int64_t>(std::bit_width(static_cast<std::uint64_t>(largest) | 1U));
  s.scratch(cub::radix_sort(product(indices.sizes), 8, 8, bits));
}

void masked_scatter(Sketch& s) {
  s.outputs();
  const TensorSpec& self = s.tensor(0);
  const TensorSpec& mask = s.tensor(1);
  const Buffer offsets = s.temporary(8 * self.numel());
  const Buffer packed_mask =
      s.temporary(mask.numel() == self.numel() && mask.is_contiguous() ? 0 : self.numel());
  s.scratch(cub::scan(self.numel(), 8));
  const Packed source(s, {2});
}

// Under deterministic algorithms these go through a sort instead.
void scatter(Sketch& s) {
  if (s.flags().deterministic) unknown_temporaries(s);
}

// A mean also counts what reached each element.
void scatter_reduce(Sketch& s) {
  if (s.flags().deterministic || s.argument(4) == Value{std::string("mean")})
    unknown_temporaries(s);
}

void unfold_backward(Sketch& s) {
  const TensorSpec result =
      s.output(0, TensorSpec::contiguous(s.tensor(0).dtype, s.argument(1).dims()));
  if (result.rank() > 0) s.scratch(8 * result.size(s.argument(2).integer()));
}

}  // namespace

void add_indexing(Table& table) {
  add(table, {"embedding_dense_backward"}, embedding_backward);
  add(table, {"index"}, through_common_strides);
  add(table, {"_index_put_impl_"}, index_put);
  add(table, {"masked_scatter_"}, masked_scatter);
  add(table,
      {"scatter", "scatter_", "scatter_add", "scatter_add_", "index_add", "index_add_",
       "index_copy", "index_copy_"},
      scatter);
  add(table, {"scatter_reduce", "scatter_reduce_"}, scatter_reduce);
  add(table, {"unfold_backward"}, unfold_backward);
  add(table, {"index_select", "gather", "index_fill_", "take", "put_"}, results_only);
}

}  // namespace memplan::rules
