// A replay in the form that a chart needs: each block's lifetime, and reserved bytes over time.
#pragma once

#include <vector>

#include "memory/replay.h"

namespace memplan {

struct Chronicle {
  struct Life {
    std::int64_t begin = 0;  // events
    std::int64_t end = 0;
    Bytes size = 0;  // of its block; 0 if it has none on the device
    Category category = Category::kTemporary;
  };

  std::vector<Life> lives;                               // by allocation
  std::vector<std::pair<std::int64_t, Bytes>> reserved;  // after each event that changes it
};

Chronicle chronicle(const Trace& trace, const ReplayOptions& options);

}  // namespace memplan
