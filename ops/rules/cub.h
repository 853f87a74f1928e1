// The temporary storage that CUB's device-wide algorithms ask for. The tile sizes are those of CUDA
// 13 on Hopper; other tunings move these figures by a few percent of the smaller terms.
#pragma once

#include "core/bytes.h"

namespace memplan::rules::cub {

// CUB aligns each part of its storage to 256 bytes, and adds slack to align the whole.
inline constexpr Bytes kSlack = 255;
constexpr Bytes part(Bytes bytes) { return round_up(bytes, 256); }

// `value` is 0 when only keys are sorted.
constexpr Bytes radix_sort(std::int64_t count, Bytes key, Bytes value, std::int64_t bits) {
  const bool wide = key == 8 || value == 8;
  if (count <= (wide ? 2304 : 4864)) return 1;
  std::int64_t tile = key == 4 && value == 4 ? 6528 : 5888;
  if (wide) tile = value == 0 ? 5760 : key == 8 ? 4608 : key == 4 ? 5376 : 5632;
  const std::int64_t passes = ceil_div(bits, 8);
  const Bytes spare = passes > 1 ? part(count * key) + part(count * value) : 0;
  return passes * 2048 + ceil_div(count, tile) * 1024 + spare + part(4 * passes) + kSlack;
}

// The state through which `tiles` thread blocks pass a running value of `item` bytes.
constexpr Bytes tile_state(std::int64_t tiles, Bytes item) {
  const std::int64_t slots = tiles + 32;
  const Bytes state = item == 2 ? part(4 * slots) + 2 * part(2 * slots) : part(2 * item * slots);
  return state + 256 + kSlack;
}

// CUB tunes the tile size separately for inclusive sums, and for no other scan.
constexpr Bytes scan(std::int64_t count, Bytes item, bool is_sum = true) {
  const std::int64_t tile = item == 8 ? 896 : item != 4 ? 3840 : is_sum ? 3072 : 1920;
  return tile_state(ceil_div(count, tile), item);
}

constexpr Bytes unique_by_key(std::int64_t count) { return tile_state(ceil_div(count, 4480), 8); }

}  // namespace memplan::rules::cub
