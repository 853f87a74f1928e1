// The type for sizes in bytes, with its units, limits and rounding.
#pragma once

#include <cstdint>

namespace memplan {

using Bytes = std::int64_t;

inline constexpr Bytes kKiB = 1024;
inline constexpr Bytes kMiB = 1024 * kKiB;
inline constexpr Bytes kGiB = 1024 * kMiB;
// More than any machine holds, yet safe to add to. Stands for "no limit".
inline constexpr Bytes kUnlimited = Bytes{1} << 60;
// The largest single allocation that a trace may hold: 16 TiB.
inline constexpr Bytes kMaxAllocation = Bytes{1} << 44;

constexpr std::int64_t ceil_div(std::int64_t value, std::int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr std::int64_t round_up(std::int64_t value, std::int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace memplan
