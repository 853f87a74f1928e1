// A model of PyTorch's cache of page-locked host memory.
#pragma once

#include <bit>
#include <unordered_map>

#include "memory/allocator.h"

namespace memplan {

// Sizes are rounded up to a power of two, and a block is reused only for its own size.
class PinnedAllocator {
 public:
  explicit PinnedAllocator(const AllocatorConfig& config)
      : max_cached_(config.pinned_max_cached_size),
        max_rounded_(std::min(config.pinned_max_round_size, max_cached_)) {}

  void allocate(Bytes bytes) {
    const Bytes size = rounded(bytes);
    if (std::int64_t& spare = spare_blocks_[size]; spare > 0) {
      --spare;
    } else {
      reserved_.add(size);
    }
  }

  void free(Bytes bytes) {
    if (bytes > max_cached_) {
      reserved_.add(-bytes);
    } else {
      ++spare_blocks_[rounded(bytes)];
    }
  }

  [[nodiscard]] const Gauge& reserved() const { return reserved_; }

 private:
  [[nodiscard]] Bytes rounded(Bytes bytes) const {
    if (bytes > max_rounded_) return bytes;
    return static_cast<Bytes>(std::bit_ceil(static_cast<std::uint64_t>(bytes)));
  }

  Bytes max_cached_;
  Bytes max_rounded_;
  std::unordered_map<Bytes, std::int64_t> spare_blocks_;
  Gauge reserved_;
};

}  // namespace memplan
