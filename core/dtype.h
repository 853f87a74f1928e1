// PyTorch's element types, for code that does not link torch.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/bytes.h"

namespace memplan {

// Numbered as c10::ScalarType is, so that the dtype arguments of ops need no translation.
enum class DType : std::uint8_t {
  kU8 = 0,
  kI8 = 1,
  kI16 = 2,
  kI32 = 3,
  kI64 = 4,
  kF16 = 5,
  kF32 = 6,
  kF64 = 7,
  kC32 = 8,
  kC64 = 9,
  kC128 = 10,
  kBool = 11,
  kBF16 = 15,
  kF8E5M2 = 23,
  kF8E4M3 = 24,
  kU16 = 27,
  kU32 = 28,
  kU64 = 29,
  kF8E8M0 = 44,
  kF4x2 = 45,
};

Bytes item_bytes(DType dtype);
std::string_view dtype_name(DType dtype);
std::optional<DType> dtype_named(std::string_view name);
std::optional<DType> dtype_with_code(std::int64_t code);

constexpr bool is_half(DType dtype) { return dtype == DType::kF16 || dtype == DType::kBF16; }
constexpr bool is_floating(DType dtype) {
  return is_half(dtype) || dtype == DType::kF32 || dtype == DType::kF64;
}

// The type in which CUDA kernels sum values of `dtype`.
DType accumulator(DType dtype);

}  // namespace memplan
