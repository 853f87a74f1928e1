// The arena: device memory that defragments itself by moving its blocks.
#pragma once

#include <string_view>

#include "memory/compacting_allocator.h"
#include "runtime/memory.h"

namespace memplan::runtime {

// One entry of an arena's log.
struct ArenaEntry {
  std::string_view action;  // allocate, free, trim, compact or refuse
  Bytes bytes = 0;
  Bytes moved = 0;
  PoolUsage usage;
};

// One range of addresses, in which a CompactingAllocator places the blocks. It grows up to its cap,
// and compacts when a request would otherwise fail. It waits for the device before it moves
// anything, so no block moves while a kernel uses it. A locked block never moves. Any thread may
// call it.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  Arena(Device& device, Bytes cap, bool keeps_log = false);
  ~Arena();

  std::shared_ptr<Memory> allocate(Bytes bytes);
  // Gives back the free pages at the top, after compacting if that is asked for.
  void trim(bool compact);

  PoolUsage usage();
  std::vector<ArenaEntry> log();
  [[nodiscard]] Bytes page() const { return page_; }
  [[nodiscard]] Device& device() const { return device_; }

 private:
  class Block;
  struct Returned {
    Allocator::Handle handle = 0;
    std::vector<Event> unfinished;
  };

  std::optional<Allocator::Handle> place(Bytes bytes);
  void collect(bool wait);
  void make_moves();
  void match_pages();
  void note(std::string_view action, Bytes bytes);

  Device& device_;
  Stream stream_;
  Bytes page_;
  Bytes cap_;
  bool keeps_log_;
  std::shared_ptr<Memory> host_buffer_;
  std::mutex mutex_;
  CompactingAllocator model_;
  std::byte* base_;
  Bytes mapped_ = 0;
  Bytes moved_ = 0;  // since the last entry of the log
  std::vector<Returned> returned_;
  std::vector<ArenaEntry> log_;
};

}  // namespace memplan::runtime
