// The history that PyTorch's allocator records of a real run, and how that becomes a Trace.
#pragma once

#include <vector>

#include "core/trace.h"

namespace memplan {

enum class Action : std::uint8_t {
  kAlloc,
  kFreeRequested,
  kFreeCompleted,
  kSegmentAlloc,
  kSegmentFree,
  kSegmentMap,
  kSegmentUnmap,
  kOutOfMemory,
};

struct HistoryEntry {
  Action action = Action::kAlloc;
  Category category = Category::kTemporary;
  StreamId stream = 0;
  std::uint32_t pool = 0;
  SiteId site = 0;
  // The line of the training loop that led here, by which steps are told apart; 0 if unknown.
  TextId loop_line = 0;
  Address address = 0;
  Bytes bytes = 0;
};

struct History {
  std::vector<HistoryEntry> entries;  // the latest; earlier ones may be lost
  // What the allocator held after the last entry, if that is known.
  std::vector<SegmentChange> final_segments;
  std::vector<HistoryEntry> final_blocks;
  // Whether its settings let it release single segments, rather than all that are free.
  bool releases_selectively = false;
};

// Adds the allocations, events and placement to a trace that holds the history's texts and sites.
// Blocks and segments that predate the history come first. Each request that failed becomes an
// allocation at address 0 that is freed at once; all but the last are optional, since the run went
// on. Throws BadInput for sizes or addresses that no GPU has.
void add_history(Trace& trace, const History& history);

}  // namespace memplan
