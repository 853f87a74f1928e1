// Says where each byte of a block came from, without holding the bytes. Two tensors with the same
// layout and the same identity of their bytes hold the same values.
#pragma once

#include <cstdint>
#include <vector>

#include "core/bytes.h"

namespace memplan {

// A hash of how a value was made.
using Identity = std::uint64_t;

// The order of the two matters.
constexpr Identity mix(Identity first, std::uint64_t second) {
  // SplitMix64's finalizer, by Steele, Lea and Flood.
  Identity bits = first * 0x9E3779B97F4A7C15U + second + 1;
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBU;
  return bits ^ (bits >> 31U);
}

class Contents {
 public:
  // The source of bytes that are all zero, wherever they are.
  static constexpr Identity kZeros = 1;

  // Makes [begin, begin + size) the bytes of the value `source`.
  void write(Bytes begin, Bytes size, Identity source);
  // `from` may be this object.
  void copy(Bytes begin, Bytes size, const Contents& from, Bytes from_begin);

  // It does not depend on `begin`, so a copy has the identity of its original.
  [[nodiscard]] Identity identity(Bytes begin, Bytes size) const;
  [[nodiscard]] bool is_zero(Bytes begin, Bytes size) const;

 private:
  struct Piece {
    Bytes begin = 0;
    Bytes end = 0;
    Identity source = 0;
    Bytes offset = 0;  // of `begin` in the source
  };

  // The pieces of a range, counted from its start. Neighbours that continue each other are joined.
  [[nodiscard]] std::vector<Piece> read(Bytes begin, Bytes size) const;
  void replace(Bytes begin, Bytes size, std::vector<Piece> pieces);

  std::vector<Piece> pieces_;  // in order; bytes that were never written are in none
};

}  // namespace memplan
