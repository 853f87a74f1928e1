#include "runtime/array.h"

#include "core/errors.h"

namespace memplan::runtime {

Bytes bytes_of(const Shape& shape, ElementType type) {
  if (shape.size() > 64) throw BadInput("an array has at most 64 dimensions");
  // A dimension of length 0 counts as 1 against the limit, so that the strides of an empty array
  // cannot overflow either.
  Bytes bytes = item_bytes(type.dtype);
  for (const std::int64_t size : shape) {
    if (size < 0) throw BadInput("a shape has a negative size");
    if (size > kMaxAllocation / bytes) throw BadInput("an array is limited to 16 TiB");
    bytes *= std::max<std::int64_t>(size, 1);
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : bytes;
}

Array::Array(Device& device, Shape shape, ElementType type, Allocate allocate)
    : device_(&device),
      shape_(std::move(shape)),
      type_(type),
      allocate_(std::move(allocate)),
      memory_(allocate_(bytes_of(shape_, type_))),
      kind_(memory_->kind()) {}

Array::Array(Device& device, Shape shape, ElementType type, std::shared_ptr<Memory> memory)
    : device_(&device),
      shape_(std::move(shape)),
      type_(type),
      memory_(std::move(memory)),
      kind_(memory_->kind()) {
  if (nbytes() > memory_->bytes()) throw BadInput("the shape needs more memory than there is");
}

void Array::resize(Shape shape) {
  const Bytes bytes = bytes_of(shape, type_);
  if (!memory_ || bytes > memory_->bytes()) {
    if (!allocate_) throw BadInput("a view cannot grow");
    free();
    memory_ = allocate_(bytes);
  }
  shape_ = std::move(shape);
}

void Array::free() {
  memory_.reset();
  shape_.clear();
}

const std::shared_ptr<Memory>& Array::memory() const {
  if (!memory_) throw BadInput("the array was freed");
  return memory_;
}

void Array::expect(ElementType type) const {
  (void)memory();
  if (type != type_) throw BadInput("the array holds " + type_.name() + ", not " + type.name());
}

void Array::check_reach(const Stream& stream) const {
  if (kind_ == MemoryKind::kGpu && device_->ordinal() >= 0 && stream.device().ordinal() < 0) {
    throw BadInput("a stream of the emulated device cannot reach a GPU's memory");
  }
}

void Array::zero(const Stream& stream) const {
  check_reach(stream);
  runtime::zero(memory(), nbytes(), stream);
}

void Array::copy_from(const Array& source, const Stream& stream) const {
  source.expect(type_);
  expect(type_);
  if (source.nbytes() != nbytes()) {
    throw BadInput("cannot copy " + std::to_string(source.nbytes()) + " bytes into " +
                   std::to_string(nbytes()));
  }
  check_reach(stream);
  source.check_reach(stream);
  copy(memory(), source.memory(), nbytes(), stream);
}

}  // namespace memplan::runtime
