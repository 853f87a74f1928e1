// Finds the smallest free block that fits a request, fast enough to replay millions of events.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <vector>

#include "core/trace.h"

namespace memplan {

// One pool's free blocks, ordered by size, then rank, then address. Sizes fall into narrow bins,
// and a bitmap finds the next bin that is not empty. Most bins hold one block, but each is a treap
// (a randomly balanced search tree) in case it holds many. `Nodes` maps a handle to a record with a
// `size`, `rank`, `address`, `bin` and `links`.
template <class Nodes>
class BestFitIndex {
 public:
  using Handle = std::uint32_t;
  static constexpr Handle kNone = ~Handle{0};

  explicit BestFitIndex(Nodes& nodes) : nodes_(&nodes) { roots_.fill(kNone); }

  void insert(Handle handle) {
    auto& node = (*nodes_)[handle];
    const std::size_t bin = bin_of(node.size);
    used_[bin / 64] |= std::uint64_t{1} << (bin % 64);
    Handle* slot = &roots_[bin];
    node.bin = static_cast<std::uint16_t>(bin);
    while (*slot != kNone && priority(*slot) > priority(handle))
      slot = &child_toward(*slot, handle);
    // Split the subtree that was here into the nodes below and above the new one.
    std::array sides{&node.links[0], &node.links[1]};
    for (Handle rest = *slot; rest != kNone;) {
      const bool above = precedes(handle, rest);
      *sides[above] = rest;
      sides[above] = &(*nodes_)[rest].links[!above];
      rest = *sides[above];
    }
    *sides[0] = *sides[1] = kNone;
    *slot = handle;
  }

  void erase(Handle handle) {
    const auto& node = (*nodes_)[handle];
    const std::size_t bin = node.bin;
    Handle* slot = &roots_[bin];
    while (*slot != handle) slot = &child_toward(*slot, handle);
    auto [low, high] = node.links;
    while (low != kNone && high != kNone) {
      const bool lifts_low = priority(low) > priority(high);
      Handle& lifted = lifts_low ? low : high;
      *slot = lifted;
      slot = &(*nodes_)[lifted].links[lifts_low];
      lifted = *slot;
    }
    *slot = low & high;
    used_[bin / 64] &= ~(std::uint64_t{roots_[bin] == kNone} << (bin % 64));
  }

  // The first block of at least `size`, or kNone.
  [[nodiscard]] Handle best_fit(Bytes size) const {
    return first_from(bin_of(size), [&](Handle handle) { return (*nodes_)[handle].size >= size; });
  }

  [[nodiscard]] Handle next(Handle after) const {
    return first_from((*nodes_)[after].bin, [&](Handle handle) { return precedes(after, handle); });
  }

 private:
  static constexpr unsigned kFineBits = 4;
  static constexpr std::size_t kBins = 40U << kFineBits;

  static std::size_t bin_of(Bytes size) {
    const auto units = static_cast<std::uint64_t>(size) / 512;
    const auto shift = std::bit_width(units | (1U << kFineBits)) - kFineBits - 1;
    return std::min<std::size_t>((shift << kFineBits) + (units >> shift), kBins - 1);
  }

  static std::uint32_t priority(Handle handle) { return handle * 0x9e3779b1U; }

  [[nodiscard]] bool precedes(Handle first, Handle second) const {
    const auto& a = (*nodes_)[first];
    const auto& b = (*nodes_)[second];
    if (a.size != b.size) return a.size < b.size;
    if (a.rank != b.rank) return a.rank < b.rank;
    return a.address != b.address ? a.address < b.address : first < second;
  }

  Handle& child_toward(Handle parent, Handle handle) {
    return (*nodes_)[parent].links[precedes(parent, handle)];
  }

  template <class Accepts>
  [[nodiscard]] Handle first_from(std::size_t bin, const Accepts& accepts) const {
    Handle found = kNone;
    for (Handle at = roots_[bin]; at != kNone;) {
      const bool accepted = accepts(at);
      found = accepted ? at : found;
      at = (*nodes_)[at].links[!accepted];
    }
    if (found != kNone) return found;
    std::size_t word = bin / 64;
    std::uint64_t later = used_[word] & (~std::uint64_t{1} << (bin % 64));
    while (later == 0) {
      if (++word == used_.size()) return kNone;
      later = used_[word];
    }
    found = roots_[word * 64 + static_cast<std::size_t>(std::countr_zero(later))];
    while ((*nodes_)[found].links[0] != kNone) found = (*nodes_)[found].links[0];
    return found;
  }

  Nodes* nodes_;
  std::array<std::uint64_t, kBins / 64> used_{};
  std::array<Handle, kBins> roots_{};
};

}  // namespace memplan
