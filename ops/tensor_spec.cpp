#include "ops/tensor_spec.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace memplan {
namespace {

Dims natural_order(std::size_t rank) {
  Dims order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Dims channels_last_order(std::size_t rank) {
  Dims order = natural_order(rank);
  if (rank == 4 || rank == 5) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

// A dimension of length 1 may have any stride.
bool is_dense_in(const TensorSpec& tensor, const Dims& order) {
  if (tensor.numel() == 0) return true;
  std::int64_t expected = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    if (tensor.size(*dim) != 1 && tensor.stride(*dim) != expected) return false;
    expected *= tensor.size(*dim);
  }
  return true;
}

}  // namespace

std::int64_t product(std::span<const std::int64_t> values) {
  return std::accumulate(values.begin(), values.end(), std::int64_t{1}, std::multiplies<>());
}

TensorSpec TensorSpec::dense(DType dtype, Dims sizes, std::span<const std::int64_t> order) {
  TensorSpec tensor{.place = Place::kDevice, .dtype = dtype, .sizes = std::move(sizes)};
  tensor.strides.resize(tensor.sizes.size());
  std::int64_t stride = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    tensor.strides.at(tensor.axis(*dim)) = stride;
    stride *= std::max<std::int64_t>(tensor.size(*dim), 1);
  }
  return tensor;
}

TensorSpec TensorSpec::contiguous(DType dtype, Dims sizes) {
  const Dims order = natural_order(sizes.size());
  return dense(dtype, std::move(sizes), order);
}

TensorSpec TensorSpec::laid_out(DType dtype, Dims sizes, bool channels_last) {
  const Dims order =
      channels_last ? channels_last_order(sizes.size()) : natural_order(sizes.size());
  return dense(dtype, std::move(sizes), order);
}

std::int64_t TensorSpec::numel() const { return defined() ? product(sizes) : 0; }

Bytes TensorSpec::storage_bytes() const {
  if (numel() == 0) return 0;
  std::int64_t last = offset;
  for (std::size_t i = 0; i < sizes.size(); ++i) last += (sizes[i] - 1) * strides[i];
  return (last + 1) * item_bytes(dtype);
}

bool TensorSpec::is_contiguous() const { return is_dense_in(*this, natural_order(sizes.size())); }

bool TensorSpec::is_channels_last() const {
  return (rank() == 4 || rank() == 5) && is_dense_in(*this, channels_last_order(sizes.size()));
}

bool TensorSpec::is_dense() const { return is_dense_in(*this, stride_order()); }

bool TensorSpec::suggests_channels_last() const {
  if ((rank() != 4 && rank() != 5) || stride(1) == 0) return false;
  const Dims order = channels_last_order(sizes.size());
  std::int64_t least = 0;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    // A shape such as [N,1,1,1] fits both memory formats, and counts as contiguous.
    const bool ambiguous = *dim == 0 && least == stride(1);
    if (size(*dim) == 0 || stride(*dim) < least || ambiguous) return false;
    least = stride(*dim) * size(*dim);
  }
  return true;
}

Dims TensorSpec::stride_order() const {
  Dims order = natural_order(sizes.size());
  // A broadcast dimension has no order of its own, and keeps its position.
  Dims movable;
  std::copy_if(order.begin(), order.end(), std::back_inserter(movable),
               [&](std::int64_t dim) { return stride(dim) != 0; });
  std::stable_sort(movable.begin(), movable.end(), [&](std::int64_t a, std::int64_t b) {
    return std::pair(stride(a), size(a)) > std::pair(stride(b), size(b));
  });
  auto next = movable.begin();
  for (std::int64_t& dim : order) {
    if (stride(dim) != 0) dim = *next++;
  }
  return order;
}

TensorSpec TensorSpec::like(DType other) const {
  TensorSpec copy = dense(other, sizes, stride_order());
  if (is_dense()) copy.strides = strides;
  return copy;
}

TensorSpec TensorSpec::transposed(std::int64_t first, std::int64_t second) const {
  TensorSpec view = *this;
  std::swap(view.sizes.at(axis(first)), view.sizes.at(axis(second)));
  std::swap(view.strides.at(axis(first)), view.strides.at(axis(second)));
  return view;
}

std::string TensorSpec::shape_text() const {
  std::string text = std::string(dtype_name(dtype)) + '[';
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    text += (i > 0 ? "," : "") + std::to_string(sizes[i]);
  }
  return text + ']';
}

}  // namespace memplan
