#include "core/contents.h"

#include <algorithm>

namespace memplan {

void Contents::write(Bytes begin, Bytes size, Identity source) {
  replace(begin, size, {{0, size, source, 0}});
}

void Contents::copy(Bytes begin, Bytes size, const Contents& from, Bytes from_begin) {
  replace(begin, size, from.read(from_begin, size));
}

Identity Contents::identity(Bytes begin, Bytes size) const {
  Identity identity = 0;
  for (const Piece& piece : read(begin, size)) {
    identity = mix(identity, piece.source);
    for (const Bytes part : {piece.begin, piece.end, piece.offset})
      identity = mix(identity, static_cast<std::uint64_t>(part));
  }
  return identity;
}

bool Contents::is_zero(Bytes begin, Bytes size) const {
  const std::vector<Piece> found = read(begin, size);
  return found.size() == 1 && found[0].source == kZeros && found[0].end - found[0].begin == size;
}

std::vector<Contents::Piece> Contents::read(Bytes begin, Bytes size) const {
  std::vector<Piece> found;
  if (size == 0) return found;
  for (auto piece = std::ranges::upper_bound(pieces_, begin, {}, &Piece::end);
       piece != pieces_.end() && piece->begin < begin + size; ++piece) {
    const Bytes first = std::max(piece->begin, begin);
    const bool is_zeros = piece->source == kZeros;
    const Piece part{first - begin, std::min(piece->end - begin, size), piece->source,
                     is_zeros ? 0 : piece->offset + first - piece->begin};
    Piece* last = found.empty() ? nullptr : &found.back();
    if (last != nullptr && last->end == part.begin && last->source == part.source &&
        (is_zeros || last->offset + last->end - last->begin == part.offset)) {
      last->end = part.end;
    } else {
      found.push_back(part);
    }
  }
  return found;
}

void Contents::replace(Bytes begin, Bytes size, std::vector<Piece> pieces) {
  if (size == 0) return;
  const Bytes end = begin + size;
  for (Piece& piece : pieces) {
    piece.begin += begin;
    piece.end += begin;
  }
  const auto first = std::ranges::upper_bound(pieces_, begin, {}, &Piece::end);
  const auto last = std::ranges::lower_bound(pieces_, end, {}, &Piece::begin);
  if (first != last) {
    // The pieces at the two ends may reach beyond the range, and keep those parts.
    if (first->begin < begin)
      pieces.insert(pieces.begin(), {first->begin, begin, first->source, first->offset});
    if (const Piece& tail = *std::prev(last); tail.end > end)
      pieces.push_back({end, tail.end, tail.source, tail.offset + end - tail.begin});
  }
  pieces_.insert(pieces_.erase(first, last), pieces.begin(), pieces.end());
}

}  // namespace memplan
