// Advanced indexing, gathers and scatters.
#include <bit>

#include "ops/rules/cub.h"
#include "ops/rules/reduce_kernel.h"
#include "ops/rules/rules.h"

namespace memplan::rules {
namespace {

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

// Folds the index tensors into one linear index, and sorts that.
void put_through_sort(Sketch& s, const TensorSpec& self, const Indices& indices,
                      const TensorSpec& values, bool checked = true) {
  const Buffer packed_self = s.contiguous(self);
  Buffer folded;
  std::int64_t slices = 1;
  for (std::size_t i = 0; i < indices.tensors.size(); ++i) {
    // Checks the largest and the smallest index.
    for (int bound = 0; bound < 2 && checked; ++bound) {
      const Buffer extreme = s.temporary(8);
      const TensorSpec index = indices.expanded(indices.tensors[i]);
      Buffer packed = s.contiguous(index);
      reduce_kernel(s, index.packed(), {}, {.bytes = 8});
      packed.reset();
      s.scratch(1);
    }
    Buffer wrapped = s.temporary(indices.bytes());
    Buffer scaled = s.temporary(indices.bytes());
    wrapped.reset();
    if (i == 0) folded = std::move(scaled);
    slices *= self.size(indices.dims[i]);
  }
  if (slices == 0 || indices.dims.empty()) return;
  const std::int64_t written = self.numel() / slices * product(indices.sizes);
  const Buffer packed_values = s.temporary(
      values.numel() == written && values.is_contiguous() ? 0 : written * item_bytes(self.dtype));
  const Buffer sorted = s.temporary(indices.bytes());
  const Buffer positions = s.temporary(indices.bytes());
  const Buffer range = arange(s, product(indices.sizes));
  const auto largest =
      product(std::span(self.sizes).first(static_cast<std::size_t>(indices.dims.back()) + 1)) - 1;
  const auto bits =
      static_cast<std::int64_t>(std::bit_width(static_cast<std::uint64_t>(largest) | 1U));
  s.scratch(cub::radix_sort(product(indices.sizes), 8, 8, bits));
}

void index_put(Sketch& s) {
  if (!s.argument(3).flag() && !s.flags().deterministic) {
    through_common_strides(s);
    return;
  }
  s.outputs();
  put_through_sort(s, s.tensor(0), Indices(s.argument(1)), s.tensor(2), !s.argument(4).flag());
}

void index_select(Sketch& s) {
  s.outputs();
  if (s.inferred(0).numel() > 0) fill_resized(s, item_bytes(s.tensor(0).dtype));
}

// index_add and index_copy. The first scales its source.
template <bool scales>
void along_one_dimension(Sketch& s) {
  s.outputs();
  if (!s.flags().deterministic || s.tensor(0).rank() == 0 || s.tensor(2).numel() == 0) return;
  Value::List list(s.tensor(0).axis(s.argument(1).integer()));
  list.push_back(s.argument(2));
  const Buffer scaled = s.copy_if(scales, s.tensor(3));
  put_through_sort(s, s.inferred(0), Indices({list}), scales ? s.tensor(3).like() : s.tensor(3));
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

// Under deterministic algorithms, scatter builds an index for each of the other dimensions, and
// then takes the sorting path of index_put.
void scatter(Sketch& s) {
  s.outputs();
  const TensorSpec& index = s.tensor(2);
  const auto* source = std::get_if<TensorSpec>(&s.argument(3).held);
  if (!s.flags().deterministic || source == nullptr || index.numel() == 0) return;
  Value::List list;
  std::vector<Buffer> ranges;
  for (std::size_t dim = 0; dim < index.sizes.size(); ++dim) {
    TensorSpec along = index;
    if (dim != index.axis(s.argument(1).integer())) {
      ranges.push_back(arange(s, index.sizes[dim]));
      along.strides.assign(index.sizes.size(), 0);
      along.strides[dim] = 1;
    }
    list.push_back({along});
  }
  TensorSpec values = *source;
  values.sizes = index.sizes;
  put_through_sort(s, s.inferred(0), Indices({list}), values);
}

// A mean also needs a count of the values that reached each element.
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
  add(table, {"index"}, through_common_strides);
  add(table, {"_index_put_impl_"}, index_put);
  add(table, {"masked_scatter_"}, masked_scatter);
  add(table, {"scatter", "scatter_", "scatter_add", "scatter_add_"}, scatter);
  add(table, {"index_add", "index_add_"}, along_one_dimension<true>);
  add(table, {"index_copy", "index_copy_"}, along_one_dimension<false>);
  add(table, {"index_select"}, index_select);
  add(table, {"scatter_reduce", "scatter_reduce_"}, scatter_reduce);
  add(table, {"unfold_backward"}, unfold_backward);
  add(table, {"gather", "index_fill_", "take", "put_"}, results_only);
}

}  // namespace memplan::rules
