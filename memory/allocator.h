// The interface that every allocator model implements, and its statistics. A segment is memory that
// an allocator got from the driver, and a block is a piece of an allocator's memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/trace.h"
#include "memory/allocator_config.h"
#include "memory/driver.h"

namespace memplan {

// A count of bytes, and the highest value that it has had.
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
  virtual std::optional<Handle> allocate(Bytes bytes, StreamId stream, PrivatePool pool) = 0;
  virtual void free(Handle handle) = 0;
  // Gives back what the driver can take. Like the real call, it waits for the device first.
  virtual void empty_cache() = 0;

  // These do nothing in a model that does not track streams, private pools or delayed frees.
  virtual void record_stream(Handle /*handle*/, StreamId /*stream*/) {}
  virtual void synchronize() {}
  virtual void release_pool(std::uint32_t /*number*/) {}
  // The block no longer counts as allocated, but stays in use until free().
  virtual void request_free(Handle /*handle*/) {}
  // Starts from a real allocator's segments, in order of address. False if the model cannot.
  virtual bool inherit(std::span<const SegmentChange> /*segments*/) { return false; }
  // After the segments, takes over each block that was in them, in order of address. `limit` is the
  // address of the next block.
  virtual std::optional<Handle> inherit(Address /*address*/, Bytes /*bytes*/, Address /*limit*/) {
    return std::nullopt;
  }

  [[nodiscard]] virtual Address address(Handle handle) const = 0;
  // The size that the block adds to `stats().allocated`.
  [[nodiscard]] virtual Bytes block_size(Handle handle) const = 0;
  // How much the allocator asks of the driver if no cached block serves a request. PyTorch prints
  // this figure after "Tried to allocate".
  [[nodiscard]] virtual Bytes growth_for(Bytes bytes) const = 0;

  // A cap on reserved bytes, as torch.cuda.set_per_process_memory_fraction sets it.
  void set_cap(Bytes cap) { cap_ = cap; }
  // Makes the models of PyTorch's native allocator append each segment that they take or release.
  void keep_journal(std::vector<SegmentChange>* journal) { journal_ = journal; }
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
  std::vector<SegmentChange>* journal_ = nullptr;
};

// The model that `config` selects.
std::unique_ptr<Allocator> make_allocator(const AllocatorConfig& config, Driver driver);

}  // namespace memplan
