// Tracks which segments an allocator holds as it takes and releases them.
#pragma once

#include <map>

#include "core/trace.h"

namespace memplan {

// The segments that a sequence of changes leaves. Mapped pages that touch are one segment.
class SegmentMap {
 public:
  void apply(const SegmentChange& change);
  // Null if no segment holds the address.
  [[nodiscard]] const SegmentChange* find(Address address) const;
  [[nodiscard]] const std::map<Address, SegmentChange>& segments() const { return segments_; }

 private:
  void cut_out(Address begin, Address end);

  std::map<Address, SegmentChange> segments_;
};

}  // namespace memplan
