#include "core/dtype.h"

#include <array>

#include "core/errors.h"

namespace memplan {
namespace {

struct Row {
  DType dtype;
  std::string_view name;
  Bytes bytes;
};

constexpr auto kRows = std::to_array<Row>({
    {DType::kF32, "f32", 4},       {DType::kBF16, "bf16", 2},     {DType::kF16, "f16", 2},
    {DType::kI64, "i64", 8},       {DType::kBool, "bool", 1},     {DType::kU8, "u8", 1},
    {DType::kI8, "i8", 1},         {DType::kI16, "i16", 2},       {DType::kI32, "i32", 4},
    {DType::kF64, "f64", 8},       {DType::kC32, "c32", 4},       {DType::kC64, "c64", 8},
    {DType::kC128, "c128", 16},    {DType::kF8E5M2, "f8e5m2", 1}, {DType::kF8E4M3, "f8e4m3", 1},
    {DType::kU16, "u16", 2},       {DType::kU32, "u32", 4},       {DType::kU64, "u64", 8},
    {DType::kF8E8M0, "f8e8m0", 1}, {DType::kF4x2, "f4x2", 1},
});

const Row& row_of(DType dtype) {
  for (const Row& row : kRows) {
    if (row.dtype == dtype) return row;
  }
  throw Error("invalid DType");
}

}  // namespace

Bytes item_bytes(DType dtype) { return row_of(dtype).bytes; }

std::string_view dtype_name(DType dtype) { return row_of(dtype).name; }

std::optional<DType> dtype_named(std::string_view name) {
  for (const Row& row : kRows) {
    if (row.name == name) return row.dtype;
  }
  return std::nullopt;
}

std::optional<DType> dtype_with_code(std::int64_t code) {
  for (const Row& row : kRows) {
    if (static_cast<std::int64_t>(row.dtype) == code) return row.dtype;
  }
  return std::nullopt;
}

DType accumulator(DType dtype) {
  if (is_half(dtype)) return DType::kF32;
  if (dtype == DType::kC32) return DType::kC64;
  if (dtype <= DType::kI64) return DType::kI64;
  return dtype;
}

}  // namespace memplan
