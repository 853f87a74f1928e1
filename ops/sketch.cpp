#include "ops/sketch.h"

namespace memplan {

Buffer& Buffer::operator=(Buffer&& other) noexcept {
  reset();
  sketch_ = other.sketch_;
  block_ = std::exchange(other.block_, -1);
  return *this;
}

void Buffer::reset() noexcept {
  if (block_ < 0) return;
  sketch_->footprint_.steps.push_back({.kind = StepKind::kFree, .block = block_});
  block_ = -1;
}

const Value::List& Sketch::inferred() {
  if (!inferred_) inferred_ = infer_();
  return *inferred_;
}

Buffer Sketch::temporary(Bytes bytes, bool optional) {
  if (bytes == 0) return {};
  footprint_.steps.push_back({.bytes = bytes, .upper_bytes = bytes, .optional = optional});
  return {this, blocks_++};
}

Buffer Sketch::contiguous(const TensorSpec& tensor, bool channels_last) {
  const bool in_place =
      channels_last && tensor.rank() > 3 ? tensor.is_channels_last() : tensor.is_contiguous();
  return copy_if(tensor.on_device() && !in_place, tensor);
}

Buffer Sketch::estimate(Bytes bytes, Bytes upper_bytes, bool optional) {
  is_estimate_ = true;
  upper_bytes = std::max(bytes, upper_bytes);
  if (upper_bytes == 0) return {};
  footprint_.steps.push_back({.bytes = bytes, .upper_bytes = upper_bytes, .optional = optional});
  return {this, blocks_++};
}

// An argument that is returned takes memory only if the op had to enlarge it.
void Sketch::place(TensorSpec& tensor) {
  if (!tensor.on_device()) return;
  if (tensor.argument >= 0 &&
      tensor.numel() <= this->tensor(static_cast<std::size_t>(tensor.argument)).numel()) {
    return;
  }
  Buffer buffer = temporary(tensor.storage_bytes());
  tensor.block = std::exchange(buffer.block_, -1);
}

TensorSpec Sketch::output(std::size_t index, TensorSpec tensor) {
  place(tensor);
  result(index, {tensor});
  return tensor;
}

void Sketch::output(std::size_t index, TensorSpec tensor, Buffer buffer) {
  tensor.block = std::exchange(buffer.block_, -1);
  result(index, {std::move(tensor)});
}

void Sketch::outputs() {
  footprint_.results = inferred();
  declared_ = true;
  for (Value& value : footprint_.results) {
    for_each_tensor(value, [&](TensorSpec& tensor) { place(tensor); });
  }
}

void Sketch::result(std::size_t index, Value value) {
  declared_ = true;
  if (footprint_.results.size() <= index) footprint_.results.resize(index + 1, {TensorSpec{}});
  footprint_.results[index] = std::move(value);
}

Footprint Sketch::finish() {
  if (!declared_) outputs();
  return std::move(footprint_);
}

}  // namespace memplan
