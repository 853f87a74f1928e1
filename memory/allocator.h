#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>

#include "core/trace.h"
#include "memory/allocator_config.h"
#include "memory/driver.h"

namespace memplan {

struct Gauge {
  Bytes current = 0;
  Bytes peak = 0;

  void add(Bytes change) {
    current += change;
    peak = std::max(peak, current);
  }
};

// The counters mean what they do in torch.cuda.memory_stats.
struct MemoryStats {
  Gauge requested;
  Gauge allocated;
  Gauge active;
  Gauge reserved;
  std::int64_t retries = 0;
};

// A model of a device allocator: it decides where blocks go, and holds no memory.
class Allocator {
 public:
  using Handle = std::uint32_t;

  virtual ~Allocator() = default;

  // Empty when out of memory, even after the retries that the real allocator makes. `bytes` > 0.
  virtual std::optional<Handle> allocate(Bytes bytes, StreamId stream) = 0;
  virtual void free(Handle handle) = 0;
  virtual void record_stream(Handle handle, StreamId stream) = 0;
  virtual void synchronize() = 0;
  virtual void empty_cache() = 0;

  [[nodiscard]] virtual Address address(Handle handle) const = 0;
  // What the block counts for in `allocated`.
  [[nodiscard]] virtual Bytes block_size(Handle handle) const = 0;
  // What a request that misses the cache asks of the driver: "Tried to allocate ...".
  [[nodiscard]] virtual Bytes growth_for(Bytes bytes) const = 0;

  // A cap on reserved bytes, as torch.cuda.set_per_process_memory_fraction sets it.
  void set_cap(Bytes cap) { cap_ = cap; }
  [[nodiscard]] Bytes cap() const { return cap_; }
  [[nodiscard]] const MemoryStats& stats() const { return stats_; }

  void reset_peaks() {
    for (Gauge* gauge : {&stats_.requested, &stats_.allocated, &stats_.active, &stats_.reserved}) {
      gauge->peak = gauge->current;
    }
  }

 protected:
  MemoryStats stats_;
  Bytes cap_ = kUnlimited;
};

// The model that `config` selects.
std::unique_ptr<Allocator> make_allocator(const AllocatorConfig& config, Driver driver);

}  // namespace memplan
