// Typed, dense arrays in GPU or host memory.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <string>

#include "core/dtype.h"
#include "runtime/memory.h"

namespace memplan::runtime {

struct ElementType {
  DType dtype = DType::kF32;
  bool is_pointer = false;  // stored as a 64-bit integer

  [[nodiscard]] std::string name() const {
    return is_pointer ? "pointer" : std::string(dtype_name(dtype));
  }
  bool operator==(const ElementType&) const = default;
};

// These only carry the bits of 16-bit floats, since the runtime does no arithmetic.
enum class Half : std::uint16_t {};
enum class BFloat16 : std::uint16_t {};

template <class T>
constexpr ElementType element_type() {
  if constexpr (std::is_pointer_v<T>) {
    return {DType::kI64, true};
  } else {
    constexpr std::array<std::pair<bool, DType>, 13> kTypes{{
        {std::is_same_v<T, float>, DType::kF32},
        {std::is_same_v<T, double>, DType::kF64},
        {std::is_same_v<T, Half>, DType::kF16},
        {std::is_same_v<T, BFloat16>, DType::kBF16},
        {std::is_same_v<T, bool>, DType::kBool},
        {std::is_same_v<T, std::int8_t>, DType::kI8},
        {std::is_same_v<T, std::uint8_t>, DType::kU8},
        {std::is_same_v<T, std::int16_t>, DType::kI16},
        {std::is_same_v<T, std::uint16_t>, DType::kU16},
        {std::is_same_v<T, std::int32_t>, DType::kI32},
        {std::is_same_v<T, std::uint32_t>, DType::kU32},
        {std::is_same_v<T, std::int64_t>, DType::kI64},
        {std::is_same_v<T, std::uint64_t>, DType::kU64},
    }};
    constexpr auto kIndex =
        std::ranges::find(kTypes, true, &std::pair<bool, DType>::first) - kTypes.begin();
    static_assert(kIndex < std::ssize(kTypes), "no array holds this type");
    return {kTypes[kIndex].second};
  }
}

using Shape = std::vector<std::int64_t>;

// Throws BadInput for a negative size, more than 64 dimensions, or more than 16 TiB.
Bytes bytes_of(const Shape& shape, ElementType type);

// A dense, typed array in memory of any kind. Copies share the memory.
class Array {
 public:
  using Allocate = std::function<std::shared_ptr<Memory>(Bytes)>;

  Array(Device& device, Shape shape, ElementType type, Allocate allocate);
  // A view of memory that already exists. It cannot grow.
  Array(Device& device, Shape shape, ElementType type, std::shared_ptr<Memory> memory);

  // Reallocates only to grow, and then loses the contents.
  void resize(Shape shape);
  // Any use after this throws, until the next resize.
  void free();

  [[nodiscard]] const std::shared_ptr<Memory>& memory() const;
  [[nodiscard]] bool is_freed() const { return !memory_; }
  [[nodiscard]] Device& device() const { return *device_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] ElementType type() const { return type_; }
  [[nodiscard]] MemoryKind kind() const { return kind_; }
  [[nodiscard]] Bytes nbytes() const { return memory_ ? bytes_of(shape_, type_) : 0; }
  [[nodiscard]] Bytes allocated_nbytes() const { return memory_ ? memory_->bytes() : 0; }
  // Null if the array is empty. In an arena, the pointer is valid only until the next allocation
  // there, which may move the block. Use Locked to keep it in place.
  [[nodiscard]] std::byte* data() const { return nbytes() == 0 ? nullptr : Locked(memory_).data(); }

  // Throws BadInput unless the array holds that type.
  template <class T>
  [[nodiscard]] std::span<T> as() const {
    expect(element_type<std::remove_const_t<T>>());
    return {reinterpret_cast<T*>(data()), static_cast<std::size_t>(nbytes()) / sizeof(T)};
  }
  void expect(ElementType type) const;

  // The two must have the same type and number of bytes.
  void copy_from(const Array& source, const Stream& stream) const;
  void zero(const Stream& stream) const;

 private:
  void check_reach(const Stream& stream) const;

  Device* device_;
  Shape shape_;
  ElementType type_;
  Allocate allocate_;
  std::shared_ptr<Memory> memory_;
  MemoryKind kind_;
};

}  // namespace memplan::runtime
