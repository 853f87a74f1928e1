// Where blocks and segments lie: for explanations, and for snapshots that PyTorch can show.
#include "memory/diagnosis.h"
#include "python/bindings/scenario.h"

namespace memplan::bindings {
namespace {

using namespace py::literals;

py::list describe_segments(const Trace& trace, const std::vector<Segment>& segments) {
  py::list rows;
  for (const auto& [extent, blocks] : segments) {
    py::list inside;
    for (const PlacedBlock& block : blocks) {
      const Allocation& allocation = trace.allocations[block.allocation];
      inside.append(py::dict("address"_a = block.address, "size"_a = block.size,
                             "bytes"_a = allocation.bytes, "site"_a = allocation.site));
    }
    rows.append(py::dict("address"_a = extent.address, "bytes"_a = extent.bytes,
                         "stream"_a = extent.stream, "pool"_a = extent.pool,
                         "small"_a = extent.small, "expandable"_a = extent.expandable,
                         "blocks"_a = inside));
  }
  return rows;
}

py::dict describe_diagnosis(const Trace& trace, const Placement& placement, std::size_t event) {
  const Diagnosis found = diagnose(trace, placement, event);
  py::list lines;
  for (const LineTotal& line : found.lines) {
    lines.append(py::dict("bytes"_a = line.bytes, "blocks"_a = line.blocks, "site"_a = line.site));
  }
  return py::dict("reserved"_a = found.reserved, "allocated"_a = found.in_use,
                  "largest_hole"_a = found.largest_hole, "lines"_a = lines,
                  "held_open"_a = describe_segments(trace, found.held_open));
}

// (action, address, size, stream, pool, site), as a snapshot's history has them.
py::list history_until(const Trace& trace, const Placement& placement, std::size_t end) {
  py::list rows;
  auto change = placement.segments.begin();
  for (std::size_t i = 0; i <= end; ++i) {
    for (; change != placement.segments.end() && change->event <= i; ++change) {
      const char* action = change->expandable
                               ? (change->released ? "segment_unmap" : "segment_map")
                               : (change->released ? "segment_free" : "segment_alloc");
      rows.append(
          py::make_tuple(action, change->address, change->bytes, change->stream, change->pool, 0));
    }
    if (i == end) break;
    const Event& event = trace.events[i];
    if (event.kind != EventKind::kAlloc && event.kind != EventKind::kFree) continue;
    const Allocation& a = trace.allocations[event.allocation];
    const Address address = placement.addresses[event.allocation];
    if (address == 0) continue;
    const auto add = [&](const char* action) {
      rows.append(py::make_tuple(action, address, a.bytes, a.stream, a.pool.number, a.site));
    };
    add(event.kind == EventKind::kAlloc ? "alloc" : "free_requested");
    if (event.kind == EventKind::kFree) add("free_completed");
  }
  return rows;
}

// The last failure of a real run, or else its peak.
py::dict recorded_crisis(const Trace& trace) {
  const auto failure = recorded_failure(trace);
  Gauge live;
  std::size_t peak = 0;
  for (std::size_t i = 0; i < trace.events.size() && !failure; ++i) {
    const Event& event = trace.events[i];
    if (event.kind != EventKind::kAlloc && event.kind != EventKind::kFree) continue;
    const Allocation& allocation = trace.allocations[event.allocation];
    // In a real run, an optional request is one that failed.
    if (allocation.optional && !trace.recorded.addresses.empty()) continue;
    live.add(event.kind == EventKind::kAlloc ? allocation.bytes : -allocation.bytes);
    if (event.kind == EventKind::kAlloc && live.current == live.peak) peak = i;
  }
  const std::size_t event = failure.value_or(peak);
  Gauge reserved;
  for (const SegmentChange& change : trace.recorded.segments) {
    if (change.event <= event) reserved.add(change.released ? -change.bytes : change.bytes);
  }
  const Bytes requested = failure ? trace.allocations[trace.events[event].allocation].bytes : 0;
  return py::dict("event"_a = event, "failed"_a = failure.has_value(), "requested"_a = requested,
                  "reserved"_a = reserved.current, "peak_reserved"_a = reserved.peak,
                  "peak_live"_a = live.peak);
}

}  // namespace

void bind_placement(py::module_& module) {
  py::class_<Placement>(module, "Placement")
      .def_readonly("inherited_allocations", &Placement::inherited_allocations)
      .def_property_readonly("has_segments",
                             [](const Placement& p) { return !p.segments.empty(); });
  module.def(
      "recorded_placement",
      [](const Trace& trace) {
        return trace.recorded.addresses.empty() && trace.recorded.segments.empty()
                   ? nullptr
                   : &trace.recorded;
      },
      py::return_value_policy::reference, py::keep_alive<0, 1>());
  module.def("place", [](const Trace& trace, const Scenario& scenario) {
    ReplayOptions options = scenario.options(trace);
    options.config.backend = Backend::kNative;
    const auto failure = replay(trace, options).failure();
    return std::pair(place(trace, options), failure ? std::optional(failure->event) : std::nullopt);
  });
  module.def("recorded_crisis", recorded_crisis);
  module.def("diagnose", describe_diagnosis);
  module.def("history_until", [](const Trace& trace, const Placement& placement, std::size_t end) {
    return history_until(trace, placement, std::min(end, trace.events.size()));
  });
  module.def("segments_at", [](const Trace& trace, const Placement& placement, std::size_t event) {
    return describe_segments(trace, address_map_at(trace, placement, event).segments);
  });
}

}  // namespace memplan::bindings
