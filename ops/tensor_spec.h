// A tensor's sizes, strides and dtype without its data, and PyTorch's rules about strides.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/dtype.h"

namespace memplan {

using Dims = std::vector<std::int64_t>;

enum class Place : std::uint8_t {
  kUndefined,
  kDevice,
  kHost,
  kNumber,  // a Python number that PyTorch wrapped in a host tensor
};

// Sizes, strides and the offset count elements.
struct TensorSpec {
  Place place = Place::kUndefined;
  DType dtype = DType::kF32;
  Dims sizes{};
  Dims strides{};
  // For an argument, this is reduced to the part that decides its alignment.
  std::int64_t offset = 0;

  // For a result: the footprint's block that holds it, and the index of the argument if it is one
  // of those, as in an in-place op. -1 is none.
  int block = -1;
  int argument = -1;

  // Dense on the device, with `order` listing dimensions from outermost to innermost.
  static TensorSpec dense(DType dtype, Dims sizes, std::span<const std::int64_t> order);
  static TensorSpec contiguous(DType dtype, Dims sizes);
  // Channels-last needs four or five dimensions; otherwise it is contiguous.
  static TensorSpec laid_out(DType dtype, Dims sizes, bool channels_last);

  [[nodiscard]] bool defined() const { return place != Place::kUndefined; }
  [[nodiscard]] bool on_device() const { return place == Place::kDevice; }
  [[nodiscard]] std::int64_t rank() const { return std::ssize(sizes); }
  // A negative `dim` counts from the end.
  [[nodiscard]] std::size_t axis(std::int64_t dim) const {
    return static_cast<std::size_t>(dim < 0 ? dim + rank() : dim);
  }
  [[nodiscard]] std::int64_t size(std::int64_t dim) const { return sizes.at(axis(dim)); }
  [[nodiscard]] std::int64_t stride(std::int64_t dim) const { return strides.at(axis(dim)); }
  [[nodiscard]] std::int64_t numel() const;
  // The size of a dense copy.
  [[nodiscard]] Bytes bytes() const { return numel() * item_bytes(dtype); }
  // The size of the smallest storage that holds this view.
  [[nodiscard]] Bytes storage_bytes() const;

  [[nodiscard]] bool is_contiguous() const;
  [[nodiscard]] bool is_channels_last() const;
  // Non-overlapping, with no gaps, in any order of dimensions.
  [[nodiscard]] bool is_dense() const;
  // Tensor::suggest_memory_format: whether the strides are ordered as channels-last ones are.
  [[nodiscard]] bool suggests_channels_last() const;
  // Dimensions from the largest stride to the smallest.
  [[nodiscard]] Dims stride_order() const;

  // What torch.empty_like gives.
  [[nodiscard]] TensorSpec like() const { return like(dtype); }
  [[nodiscard]] TensorSpec like(DType other) const;
  // The same sizes and dtype, contiguous or channels-last.
  [[nodiscard]] TensorSpec packed(bool channels_last = false) const {
    return laid_out(dtype, sizes, channels_last);
  }
  [[nodiscard]] TensorSpec transposed(std::int64_t first, std::int64_t second) const;
  // "bf16[8,1024]"
  [[nodiscard]] std::string shape_text() const;

  bool operator==(const TensorSpec&) const = default;
};

std::int64_t product(std::span<const std::int64_t> values);

}  // namespace memplan
