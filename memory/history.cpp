#include "memory/history.h"

#include <algorithm>
#include <map>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "core/errors.h"
#include "memory/segment_map.h"
#include "memory/step_inference.h"

namespace memplan {
namespace {

bool is_free(Action action) {
  return action == Action::kFreeRequested || action == Action::kFreeCompleted;
}
bool is_release(Action action) {
  return action == Action::kSegmentFree || action == Action::kSegmentUnmap;
}
bool is_growth(Action action) {
  return action == Action::kSegmentAlloc || action == Action::kSegmentMap;
}

void check(Address address, Bytes bytes) {
  if (address < 0 || address >= kUnlimited / 8 || bytes < 0 || bytes > kMaxAllocation) {
    throw BadInput("it has an impossible address or size");
  }
}

SegmentChange change_of(const HistoryEntry& entry) {
  const bool pages = entry.action == Action::kSegmentMap || entry.action == Action::kSegmentUnmap;
  return {.address = entry.address,
          .bytes = entry.bytes,
          .stream = entry.stream,
          .pool = entry.pool,
          .released = is_release(entry.action),
          .small = entry.bytes == 2 * kMiB || (pages && entry.bytes < 11 * kMiB),
          .expandable = pages};
}

// The segments that existed before the first entry, found by undoing the history from its end.
SegmentMap first_segments(const History& history) {
  SegmentMap held;
  for (const SegmentChange& segment : history.final_segments) {
    if (segment.bytes > 0) held.apply(segment);
  }
  for (auto entry = history.entries.rbegin(); entry != history.entries.rend(); ++entry) {
    if (entry->bytes == 0 || !(is_growth(entry->action) || is_release(entry->action))) continue;
    SegmentChange undone = change_of(*entry);
    undone.released = !undone.released;
    held.apply(undone);
  }
  return held;
}

// The blocks that existed before the first entry: those that are freed, or are still there at the
// end, with no allocation on record.
std::map<Address, HistoryEntry> first_blocks(const History& history) {
  std::map<Address, HistoryEntry> blocks;
  std::unordered_set<Address> seen;
  for (const HistoryEntry& entry : history.entries) {
    if (entry.action != Action::kAlloc && !is_free(entry.action)) continue;
    if (seen.insert(entry.address).second && is_free(entry.action)) blocks[entry.address] = entry;
  }
  for (const HistoryEntry& block : history.final_blocks) {
    if (!seen.contains(block.address)) blocks[block.address] = block;
  }
  return blocks;
}

// A run that makes this many requests after a failure has survived it. An exception's handler may
// make a few, to tell the other ranks for example.
constexpr std::size_t kRequestsOfASurvivor = 16;

class Builder {
 public:
  Builder(Trace& trace, const History& history) : trace_(trace), history_(history) {}

  void build() {
    held_ = first_segments(history_);
    Placement& placed = trace_.recorded;
    for (const auto& [address, segment] : held_.segments())
      placed.segments.emplace_back(segment).event = 0;
    for (const auto& [address, block] : first_blocks(history_)) allocate(block);
    placed.inherited_segments = static_cast<std::uint32_t>(placed.segments.size());
    placed.inherited_allocations = static_cast<std::uint32_t>(placed.addresses.size());

    const std::vector<HistoryEntry>& entries = history_.entries;
    const bool completes = std::ranges::any_of(
        entries, [](const HistoryEntry& entry) { return entry.action == Action::kFreeCompleted; });
    const std::vector<StepMark> marks = infer_steps(trace_, entries);
    auto mark = marks.begin();
    for (std::size_t i = 0; i < entries.size(); ++i) {
      for (; mark != marks.end() && mark->entry == i; ++mark) add(mark->kind);
      const HistoryEntry* next = i + 1 < entries.size() ? &entries[i + 1] : nullptr;
      follow(entries[i], next, completes);
    }
    for (; mark != marks.end(); ++mark) add(mark->kind);
    if (last_failure_ && trace_.allocations.size() - *last_failure_ > kRequestsOfASurvivor) {
      trace_.allocations[*last_failure_].optional = true;
    }
  }

 private:
  void follow(const HistoryEntry& entry, const HistoryEntry* next, bool completes) {
    if (entry.action == Action::kAlloc) {
      allocate(entry);
    } else if (entry.action == Action::kOutOfMemory) {
      fail(entry);
    } else if (entry.action == Action::kFreeRequested && completes) {
      const bool at_once = next != nullptr && next->action == Action::kFreeCompleted &&
                           next->address == entry.address;
      const auto found = live_.find(entry.address);
      if (!at_once && found != live_.end()) add(EventKind::kFreeRequested, found->second);
    } else if (is_free(entry.action)) {
      free(entry.address);
    } else if (entry.bytes > 0) {
      change_segments(entry, next);
    }
  }

  void change_segments(const HistoryEntry& entry, const HistoryEntry* next) {
    SegmentChange change = change_of(entry);
    change.event = trace_.events.size();
    if (change.expandable && next != nullptr && next->action == Action::kAlloc) {
      change.small = next->bytes <= kMiB;
    }
    held_.apply(change);
    trace_.recorded.segments.push_back(change);
    // The history has no entry for empty_cache(), so a call is inferred from a run of releases.
    if (!change.released || (next != nullptr && is_release(next->action))) return;
    const bool for_a_request =
        next != nullptr && (is_growth(next->action) || next->action == Action::kOutOfMemory);
    if (!for_a_request || !history_.releases_selectively) add(EventKind::kEmptyCache);
  }

  void allocate(const HistoryEntry& entry) {
    free(entry.address);
    const SegmentChange* segment = held_.find(entry.address);
    const AllocationId id = request(entry, segment != nullptr ? segment->pool : entry.pool);
    trace_.recorded.addresses.push_back(std::max<Address>(entry.address, 1));
    live_[entry.address] = id;
  }

  void fail(const HistoryEntry& entry) {
    if (last_failure_) trace_.allocations[*last_failure_].optional = true;
    last_failure_ = request(entry, entry.pool);
    trace_.recorded.addresses.push_back(0);
    add(EventKind::kFree, *last_failure_);
  }

  AllocationId request(const HistoryEntry& entry, std::uint32_t pool) {
    const auto id = static_cast<AllocationId>(trace_.allocations.size());
    trace_.allocations.push_back({.bytes = entry.bytes,
                                  .upper_bytes = entry.bytes,
                                  .site = entry.site,
                                  .stream = entry.stream,
                                  .category = entry.category,
                                  .pool = {.number = pool}});
    trace_.events.push_back({EventKind::kAlloc, entry.site, id});
    return id;
  }

  void free(Address address) {
    if (const auto block = live_.extract(address)) add(EventKind::kFree, block.mapped());
  }

  void add(EventKind kind, AllocationId id = 0) { trace_.events.push_back({kind, 0, id}); }

  Trace& trace_;
  const History& history_;
  SegmentMap held_;
  std::unordered_map<Address, AllocationId> live_;
  std::optional<AllocationId> last_failure_;
};

}  // namespace

void add_history(Trace& trace, const History& history) {
  for (const auto* entries : {&history.entries, &history.final_blocks}) {
    for (const HistoryEntry& entry : *entries) check(entry.address, entry.bytes);
  }
  for (const SegmentChange& segment : history.final_segments) check(segment.address, segment.bytes);
  Builder(trace, history).build();
  validate(trace);
}

}  // namespace memplan
