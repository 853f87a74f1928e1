// An allocator's settings, and the parser for PYTORCH_CUDA_ALLOC_CONF.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "core/bytes.h"
#include "core/torch_version.h"

namespace memplan {

// Which of two equally large free blocks is taken.
enum class TieBreak : std::uint8_t { kLowestAddress, kOldestSegment };

// When a freed block that other streams used (record_stream) becomes reusable. These are the
// earliest and the latest case, and a real run lies between them.
enum class StreamTiming : std::uint8_t { kAtNextAllocation, kAtNextSynchronize };

// kCompacting is memplan's own arena. kArenaSettings selects it, and PyTorch does not know that
// word.
inline constexpr std::string_view kArenaSettings = "compacting";
enum class Backend : std::uint8_t { kNative, kCudaMallocAsync, kCompacting };

struct AllocatorConfig {
  Backend backend = Backend::kNative;
  bool expandable_segments = false;
  Bytes max_split_size = kUnlimited;
  Bytes large_segment_size = 20 * kMiB;
  Bytes max_non_split_rounding = 20 * kMiB;
  double garbage_collection_threshold = 0;
  double memory_fraction = 1;
  // throw_on_cudamalloc_oom: a request that would take reserved memory past `rejection_limit` fails
  // at once, with the cache left as it is. That limit is `memory_fraction` of the card.
  bool rejects_early = false;
  Bytes rejection_limit = kUnlimited;
  // roundup_power2_divisions for sizes from 1 MiB, 2 MiB, 4 MiB and so on: the index is
  // floor(log2(size)) - 20, clamped. The values 0 and 1 mean "round to 512 bytes".
  std::array<int, 16> roundup_divisions{};
  Bytes pinned_max_round_size = kUnlimited;
  Bytes pinned_max_cached_size = kUnlimited;
  TieBreak tie_break = TieBreak::kLowestAddress;
  StreamTiming stream_timing = StreamTiming::kAtNextAllocation;

  bool operator==(const AllocatorConfig&) const = default;
};

// Reads the syntax of PYTORCH_CUDA_ALLOC_CONF, or kArenaSettings. Throws BadInput, naming the
// setting at fault.
AllocatorConfig parse_allocator_config(std::string_view text, TorchVersion torch);

}  // namespace memplan
