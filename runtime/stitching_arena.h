// The arena that backs torch's tensors: device memory whose blocks never move.
#pragma once

#include <map>
#include <mutex>
#include <unordered_map>

#include "memory/stitching_allocator.h"
#include "runtime/stream.h"

namespace memplan::runtime {

// A StitchingAllocator places the blocks, so the model that predicts a run is the code that runs.
// A stitched block lives in a window: other addresses, at which its pages are mapped a second time.
// Windows are kept, so a step that repeats an earlier one asks nothing of the driver.
//
// Freed memory is reused at once on any stream, which first waits for the streams that used it.
// Any thread may call it.
class StitchingArena {
 public:
  // `capacity` is the most that it can ever hold.
  StitchingArena(Device& device, Bytes capacity);
  StitchingArena(const StitchingArena&) = delete;
  StitchingArena& operator=(const StitchingArena&) = delete;
  ~StitchingArena();

  // Null for 0 bytes. Throws OutOfMemory.
  std::byte* allocate(Bytes bytes, StreamHandle stream);
  // Notes that another stream uses the block too. It ignores memory that is not the arena's.
  void record_stream(std::byte* data, StreamHandle stream);
  void free(std::byte* data);
  // Gives back the free pages at the top.
  void trim();

  void set_cap(Bytes cap);
  void reset_peaks();
  MemoryStats stats();
  // How many pages it has mapped into windows so far.
  std::int64_t pages_stitched();

 private:
  using PageNumbers = std::vector<std::size_t>;

  struct Block {
    Allocator::Handle handle = 0;
    std::vector<StreamHandle> streams;
  };

  // The frees of blocks that one stream used.
  struct Frees {
    Event after_latest;
    std::int64_t count = 0;
    std::unordered_map<StreamHandle, std::int64_t> awaited_by;
  };

  std::byte* data_of(Allocator::Handle handle);
  std::byte* open_window(const PageNumbers& numbers);
  void close_idle_windows();
  void unmap(std::byte* address, std::size_t pages);
  void match_pages();
  void await_frees(StreamHandle stream);

  Device& device_;
  Bytes capacity_;
  std::byte* base_;
  std::mutex mutex_;
  StitchingAllocator model_;
  std::vector<PageHandle> pages_;
  std::unordered_map<std::byte*, Block> blocks_;
  std::map<PageNumbers, std::byte*> windows_;
  std::size_t pages_in_windows_ = 0;
  std::int64_t pages_stitched_ = 0;
  std::unordered_map<StreamHandle, Frees> frees_;
};

}  // namespace memplan::runtime
