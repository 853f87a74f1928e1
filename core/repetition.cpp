#include "core/repetition.h"

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <tuple>

#include "core/excerpt.h"

namespace memplan {
namespace {

// What one step leaves to the next.
struct Handover {
  std::map<AllocationId, AllocationId>
      successors;                  // of each older block that it frees, or kLeftOut
  std::set<AllocationId> lasting;  // its survivors that take no block's place
};

Handover handover_of(const Trace& trace, EventRange step) {
  Handover handover;
  std::vector<AllocationId> older;
  for (std::size_t i = step.first; i < step.second; ++i) {
    const Event& event = trace.events[i];
    if (event.kind == EventKind::kAlloc) handover.lasting.insert(event.allocation);
    if (event.kind == EventKind::kFree && handover.lasting.erase(event.allocation) == 0)
      older.push_back(event.allocation);
  }
  const auto kind_of = [&](AllocationId id) {
    const Allocation& block = trace.allocations[id];
    return std::tuple(block.bytes, block.stream, block.pinned);
  };
  std::map<std::tuple<Bytes, StreamId, bool>, std::deque<AllocationId>> survivors;
  for (const AllocationId id : handover.lasting) survivors[kind_of(id)].push_back(id);
  std::ranges::sort(older);
  for (const AllocationId id : older) {
    std::deque<AllocationId>& alike = survivors[kind_of(id)];
    handover.successors[id] = alike.empty() ? kLeftOut : alike.front();
    if (alike.empty()) continue;
    handover.lasting.erase(alike.front());
    alike.pop_front();
  }
  return handover;
}

// Appends stretches of one trace to another.
class Copier {
 public:
  explicit Copier(const Trace& from) : from_(from), to_(from), ids_(from.allocations.size()) {
    to_.allocations.clear();
    to_.events.clear();
    to_.ops.clear();
    to_.operands.clear();
  }

  // The allocations in `existing` are not made again.
  void append(EventRange range, const std::set<AllocationId>& existing = {}) {
    auto op = std::ranges::lower_bound(from_.ops, range.first, {}, &Op::event);
    for (std::size_t i = range.first; i < range.second; ++i) {
      for (; op != from_.ops.end() && op->event == i; ++op) append_op(op);
      if (i == from_.events.size()) break;
      Event event = from_.events[i];
      if (event.kind == EventKind::kAlloc) {
        if (existing.contains(event.allocation)) continue;
        ids_[event.allocation] = static_cast<AllocationId>(to_.allocations.size());
        to_.allocations.push_back(from_.allocations[event.allocation]);
      }
      if (names_allocation(event.kind)) {
        event.allocation = ids_[event.allocation];
        if (event.allocation == kLeftOut) continue;
      }
      to_.events.push_back(event);
    }
  }

  void hand_over(const Handover& handover) {
    for (const auto& [older, successor] : handover.successors) {
      ids_[older] = successor == kLeftOut ? kLeftOut : ids_[successor];
    }
  }

  Trace take() { return std::move(to_); }

 private:
  void append_op(std::vector<Op>::const_iterator op) {
    for (const AllocationId id :
         operands_of(from_, static_cast<std::size_t>(op - from_.ops.begin()))) {
      if (ids_[id] != kLeftOut) to_.operands.push_back(ids_[id]);
    }
    Op& copy = to_.ops.emplace_back(*op);
    copy.event = to_.events.size();
    copy.operands_end = static_cast<std::uint32_t>(to_.operands.size());
  }

  const Trace& from_;
  Trace to_;
  std::vector<AllocationId> ids_;  // in `to_`, of the latest copy of each allocation
};

}  // namespace

Trace with_last_step_repeated(const Trace& trace, int times) {
  std::vector<std::size_t> ends;
  for (std::size_t i = 0; i < trace.events.size(); ++i) {
    if (trace.events[i].kind == EventKind::kStepEnd) ends.push_back(i + 1);
  }
  if (ends.size() < 2) return trace;
  const EventRange step{ends[ends.size() - 2], ends.back()};
  const Handover handover = handover_of(trace, step);
  Copier copier(trace);
  copier.append({0, step.second});
  for (int repeat = 0; repeat < times; ++repeat) {
    copier.hand_over(handover);
    copier.append(step, handover.lasting);
  }
  // One past the last event, for the ops that come after it.
  copier.append({step.second, trace.events.size() + 1});
  return copier.take();
}

}  // namespace memplan
