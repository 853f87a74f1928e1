#include "core/trace.h"

#include <algorithm>
#include <array>

#include "core/errors.h"

namespace memplan {
namespace {

void require(bool holds, const char* problem) {
  if (!holds) throw BadInput(std::string("the trace is damaged: ") + problem);
}

void validate_tables(const Trace& trace) {
  require(!trace.texts.empty() && !trace.sites.empty(), "a table is empty");
  for (const Site& site : trace.sites) {
    require(
        std::max({site.op, site.module, site.user_line, site.library_line}) < trace.texts.size(),
        "a site names a missing text");
    require(site.phase <= Phase::kOther, "unknown phase");
  }
  for (const Allocation& allocation : trace.allocations) {
    require(0 <= allocation.bytes && allocation.bytes <= allocation.upper_bytes &&
                allocation.upper_bytes <= kMaxAllocation,
            "an allocation has an impossible size");
    require(allocation.site < trace.sites.size(), "an allocation names a missing site");
    require(std::max(allocation.shape, allocation.name) < trace.texts.size(),
            "an allocation names a missing text");
    require(allocation.category <= Category::kOther, "unknown category");
    require(allocation.pool.number <= kMaxPools, "an allocation names an impossible pool");
  }
}

void validate_ops(const Trace& trace) {
  Op last;
  for (const Op& op : trace.ops) {
    require(last.event <= op.event && op.event <= trace.events.size() &&
                op.site < trace.sites.size() && last.operands_end <= op.operands_end &&
                op.operands_end <= trace.operands.size(),
            "an op is out of order");
    last = op;
  }
  for (const AllocationId operand : trace.operands) {
    require(operand < trace.allocations.size(), "an op names a missing allocation");
  }
}

void validate_placement(const Trace& trace) {
  const Placement& placed = trace.recorded;
  require(placed.addresses.empty() || placed.addresses.size() == trace.allocations.size(),
          "addresses do not match allocations");
  require(placed.inherited_allocations <= placed.addresses.size() &&
              placed.inherited_segments <= placed.segments.size(),
          "more is inherited than recorded");
  for (AllocationId id = 0; id < placed.inherited_allocations; ++id) {
    require(trace.events[id].kind == EventKind::kAlloc, "inherited allocations do not come first");
  }
  const auto is_address = [](Address address) { return 0 <= address && address < kUnlimited; };
  require(std::ranges::all_of(placed.addresses, is_address), "an address is impossible");
  require(std::ranges::is_sorted(placed.segments, {}, &SegmentChange::event),
          "segments are out of order");
  Bytes held = 0;
  for (const SegmentChange& change : placed.segments) {
    require(is_address(change.address) && 0 < change.bytes && change.bytes <= kMaxAllocation &&
                change.event <= trace.events.size() && change.pool <= kMaxPools,
            "a segment is impossible");
    held += change.bytes;
    require(held < kUnlimited, "more than 1 EiB of segments come and go");
  }
}

}  // namespace

std::string_view phase_name(Phase phase) {
  constexpr std::array kNames{"setup", "forward", "backward", "recompute", "optimizer", "other"};
  return kNames.at(static_cast<std::size_t>(phase));
}

std::string_view category_name(Category category) {
  constexpr std::array kNames{"temporaries", "parameters", "gradients", "optimizer_state",
                              "activations", "workspace",  "other"};
  return kNames.at(static_cast<std::size_t>(category));
}

Category category_named(std::string_view name) {
  for (std::size_t i = 0; i < kCategoryCount; ++i) {
    if (category_name(static_cast<Category>(i)) == name) return static_cast<Category>(i);
  }
  throw BadInput("unknown category " + std::string(name));
}

std::span<const AllocationId> operands_of(const Trace& trace, std::size_t op) {
  return std::span(trace.operands)
      .first(trace.ops[op].operands_end)
      .subspan(op == 0 ? 0 : trace.ops[op - 1].operands_end);
}

void validate(const Trace& trace) {
  validate_tables(trace);
  std::vector<bool> live;
  Bytes live_bytes = 0;
  for (const Event& event : trace.events) {
    require(event.kind <= EventKind::kFreeRequested, "unknown event");
    require(event.site < trace.sites.size(), "an event names a missing site");
    require(0 <= event.value && event.value <= kUnlimited, "an event has an impossible value");
    if (event.kind == EventKind::kAlloc) {
      require(event.allocation == live.size() && live.size() < trace.allocations.size(),
              "allocations are out of order");
      live.push_back(true);
      live_bytes += trace.allocations[event.allocation].upper_bytes;
      require(live_bytes < kUnlimited / 4, "more than 256 PiB are alive");
    } else if (event.kind == EventKind::kFree || event.kind == EventKind::kRecordStream ||
               event.kind == EventKind::kFreeRequested) {
      require(event.allocation < live.size() && live[event.allocation],
              "an event names an allocation that is not alive");
      if (event.kind == EventKind::kFree) {
        live[event.allocation] = false;
        live_bytes -= trace.allocations[event.allocation].upper_bytes;
      }
    }
  }
  require(live.size() == trace.allocations.size(), "an allocation has no event");
  validate_ops(trace);
  validate_placement(trace);
}

}  // namespace memplan
