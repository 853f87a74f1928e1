// When the copies between the host and the GPU end, in the rehearsal of a step.
#pragma once

#include <cstddef>
#include <vector>

#include "core/bytes.h"
#include "ops/gpu_profile.h"

namespace memplan::planner {

// The link. Each direction takes its copies in turn, and the two share a limit.
class Traffic {
 public:
  explicit Traffic(const GpuProfile& gpu);

  // Each takes the time at which the copy may start, and returns the time at which it ends.
  double fetch(Bytes bytes, double ready) { return copy(inward_, bytes, ready); }
  double send(Bytes bytes, double ready) { return copy(outward_, bytes, ready); }
  [[nodiscard]] double idle_at() const;

 private:
  struct Queue {
    double seconds_per_byte = 0;
    double idle_at = 0;
  };

  double copy(Queue& direction, Bytes bytes, double ready);

  Queue inward_;
  Queue outward_;
  Queue both_;
};

// How many chunks are loaded ahead of the one in use. One slot is left for a write-back.
std::size_t prefetch_distance(std::size_t slots);

// The slots through which weights on the host pass. It acts out runtime/chunk_store.h.
class Slots {
 public:
  // `order` lists the chunks as a step uses them. The slots start as the step before left them.
  Slots(Traffic& traffic, Bytes chunk_bytes, std::size_t slots, std::vector<std::size_t> order);

  // The GPU is done with the chunk in use at `now`. Returns when it can start on this one, which is
  // the same or the next in the order.
  double use(std::size_t chunk, double now);
  void modify_chunk_in_use();
  // The CPU rewrites the chunk on the host until this time.
  void rewrite_on_host(std::size_t chunk, double until);

 private:
  struct Slot {
    std::size_t chunk = 0;
    std::size_t needed_at = 0;  // a position in the order
    double ready_at = 0;
    bool is_filled = false;
    bool is_modified = false;
  };

  Slot* slot_of(std::size_t chunk);
  Slot* load(std::size_t position);

  Traffic& traffic_;
  Bytes chunk_bytes_;
  std::vector<std::size_t> order_;
  std::vector<std::size_t> next_use_;  // for each position, of the same chunk
  std::vector<double> home_ready_at_;  // by chunk
  std::vector<Slot> slots_;
  Slot* in_use_ = nullptr;
  std::size_t position_ = 0;  // of the next use
};

}  // namespace memplan::planner
