// The chunk store, which keeps chunks of parameters on the host and brings each to the GPU in time.
#pragma once

#include "runtime/memory.h"

namespace memplan::runtime {

// Chunks of one size. Each has a home in pinned memory, and the device caches a few of them in
// slots. Copies run on two streams of the store's own, so that compute waits only for the chunk it
// needs. Any thread may call it.
class ChunkStore {
 public:
  struct Traffic {
    std::int64_t loads = 0;
    std::int64_t write_backs = 0;
  };

  // `slots` is device memory for one chunk or more. The chunks' first contents are undefined.
  ChunkStore(Device& device, Bytes chunk_bytes, std::size_t chunks, std::shared_ptr<Memory> slots);
  ~ChunkStore();

  // Gives the order in which chunks are acquired, which repeats and has no chunk twice in a row:
  // {0, 1, 2, 1} for a forward and a backward pass over three. The store then evicts the chunk that
  // is needed farthest ahead, rather than the least recently used, and each acquire prefetches the
  // next `distance` chunks. If it prefetches, it also starts to write other chunks back.
  void set_order(std::vector<std::size_t> order, std::size_t distance);

  // Starts to load the chunk unless it is on the device already. False if every slot is held.
  bool prefetch(std::size_t chunk);
  // Returns the chunk's slot, which work on `stream` may use until release(). These calls nest.
  // Throws OutOfMemory if every slot is held.
  std::size_t acquire(std::size_t chunk, const Stream& stream);
  void release(std::size_t chunk, const Stream& stream, bool modified);
  // Starts to write the chunk back if it was modified, and frees its slot.
  void evict(std::size_t chunk);

  // Evicts the chunk and waits for its copies. The host may then read and write it until it is next
  // prefetched or acquired.
  const std::shared_ptr<Memory>& on_host(std::size_t chunk);

  [[nodiscard]] std::byte* slot_data(std::size_t slot) const;
  [[nodiscard]] Bytes chunk_bytes() const { return chunk_bytes_; }
  [[nodiscard]] const Stream& load_stream() const { return in_; }
  [[nodiscard]] const Stream& store_stream() const { return out_; }
  bool is_resident(std::size_t chunk);
  Traffic traffic();

 private:
  struct Slot {
    std::optional<std::size_t> chunk;
    int holders = 0;
    bool modified = false;
    std::int64_t used_at = 0;
    Uses uses;
  };

  Slot* slot_of(std::size_t chunk);
  [[nodiscard]] std::size_t index_of(const Slot& slot) const {
    return static_cast<std::size_t>(&slot - slots_.data());
  }
  [[nodiscard]] std::size_t steps_until(std::size_t chunk) const;
  Slot* load(std::size_t chunk, std::size_t spare_until);
  void write_back(Slot& slot);
  void vacate(Slot& slot);

  Bytes chunk_bytes_;
  Stream in_;
  Stream out_;
  Locked memory_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Memory>> homes_;
  std::vector<Slot> slots_;
  std::vector<std::size_t> order_;
  std::size_t position_ = 0;  // of the latest acquire
  std::size_t distance_ = 0;
  std::int64_t clock_ = 0;
  Traffic traffic_;
};

}  // namespace memplan::runtime
