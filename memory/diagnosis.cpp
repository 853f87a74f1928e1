#include "memory/diagnosis.h"

#include <algorithm>
#include <functional>
#include <map>

namespace memplan {
namespace {

constexpr std::size_t kListed = 8;

template <class T>
void keep_largest(std::vector<T>& items, auto measure) {
  std::ranges::stable_sort(items, std::greater{}, measure);
  items.resize(std::min(items.size(), kListed));
}

}  // namespace

Diagnosis diagnose(const Trace& trace, const Placement& placement, std::size_t event) {
  AddressMap map = address_map_at(trace, placement, event);
  Diagnosis diagnosis{.reserved = map.reserved, .in_use = map.in_use, .lines{}, .held_open{}};

  std::ranges::stable_sort(map.live, std::greater{}, &PlacedBlock::size);
  std::map<std::tuple<TextId, TextId, Phase>, LineTotal> lines;
  for (const PlacedBlock& block : map.live) {
    const SiteId id = trace.allocations[block.allocation].site;
    const Site& site = trace.sites[id];
    LineTotal& total =
        lines.try_emplace({site.user_line, site.library_line, site.phase}, LineTotal{id})
            .first->second;
    total.bytes += block.size;
    ++total.blocks;
  }
  for (const auto& [line, total] : lines) diagnosis.lines.push_back(total);
  keep_largest(diagnosis.lines, &LineTotal::bytes);

  for (Segment& segment : map.segments) {
    diagnosis.largest_hole = std::max(diagnosis.largest_hole, segment.largest_hole());
    // Up to 1 MiB of free space is left by rounding, and no request could use it.
    if (segment.blocks.empty() || segment.free_bytes() <= kMiB) continue;
    diagnosis.held_open.push_back(std::move(segment));
  }
  keep_largest(diagnosis.held_open, &Segment::free_bytes);
  return diagnosis;
}

std::optional<std::size_t> recorded_failure(const Trace& trace) {
  if (trace.recorded.addresses.empty()) return std::nullopt;
  for (std::size_t i = trace.events.size(); i-- > 0;) {
    const Event& event = trace.events[i];
    if (event.kind != EventKind::kAlloc || trace.recorded.addresses[event.allocation] != 0)
      continue;
    if (!trace.allocations[event.allocation].optional) return i;
  }
  return std::nullopt;
}

}  // namespace memplan
