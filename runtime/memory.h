// Blocks of GPU and host memory that know which queued work still uses them, so that they can be
// copied and freed safely from any stream.
#pragma once

#include <functional>
#include <mutex>
#include <optional>

#include "runtime/stream.h"

namespace memplan::runtime {

enum class MemoryKind : std::uint8_t { kGpu, kCpu, kPinned, kPinnedPool };

// The work that may still touch some memory: the latest on each stream.
class Uses {
 public:
  // Notes that the work queued on `stream` so far uses the memory.
  void add(const Stream& stream);
  // The same, where `mark` has just been taken of that work.
  void add(const Stream& stream, const Event& mark) { replace(stream, mark); }
  // The same, but it also covers work that is queued later, up to the next precede(), synchronize()
  // or unfinished(). This is for another library's kernels, whose launches are not seen.
  void add_open(const Stream& stream);
  // Notes a use on unknown streams. Only waiting for the whole device shows that it has ended.
  void add_unknown(Device& device);

  // Makes `stream` wait for the known work.
  void precede(const Stream& stream);
  void synchronize();
  // Waits for the unknown work, if there is any.
  void settle_unknown();
  [[nodiscard]] std::vector<Event> unfinished();

 private:
  struct Use {
    Stream stream;
    std::optional<Event> event;
  };
  void replace(const Stream& stream, std::optional<Event> event);

  std::mutex mutex_;
  std::vector<Use> uses_;
  Device* unknown_ = nullptr;
};

// A block of any kind. Its destructor gives it back in a way that is safe while work is unfinished.
class Memory {
 public:
  Memory(MemoryKind kind, Bytes bytes) : kind_(kind), bytes_(bytes) {}
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  virtual ~Memory() = default;

  // An arena's block stays at the address only between lock() and unlock(), which nest.
  virtual std::byte* lock() = 0;
  virtual void unlock() {}

  [[nodiscard]] MemoryKind kind() const { return kind_; }
  [[nodiscard]] Bytes bytes() const { return bytes_; }
  Uses& uses() { return uses_; }

 private:
  MemoryKind kind_;
  Bytes bytes_;
  Uses uses_;
};

// Keeps memory alive and in place.
class Locked {
 public:
  explicit Locked(std::shared_ptr<Memory> memory)
      : memory_(std::move(memory)), data_(memory_->lock()) {}
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;
  ~Locked() { memory_->unlock(); }

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] Memory& memory() const { return *memory_; }

 private:
  std::shared_ptr<Memory> memory_;
  std::byte* data_;
};

// Memory that never moves. `release` is given the unfinished work, and may be empty for a view.
std::shared_ptr<Memory> fixed_memory(MemoryKind kind, std::byte* data, Bytes bytes,
                                     std::function<void(Uses&)> release);

// check_size() throws BadInput for a size outside 0 to 16 TiB. Each allocating function checks its
// size, gives a null pointer for 0 bytes, and throws OutOfMemory if there is no room.
void check_size(Bytes bytes);
std::shared_ptr<Memory> allocate_cpu(Bytes bytes);
std::shared_ptr<Memory> allocate_pinned(Device& device, Bytes bytes);
std::shared_ptr<Memory> allocate_gpu(Device& device, Bytes bytes);
std::shared_ptr<Memory> allocate_from_pool(const Stream& stream, Bytes bytes);

// Both are queued on `stream`, after the memory's earlier work on any stream. Host memory is zeroed
// at once.
void copy(const std::shared_ptr<Memory>& to, const std::shared_ptr<Memory>& from, Bytes bytes,
          const Stream& stream);
void zero(const std::shared_ptr<Memory>& memory, Bytes bytes, const Stream& stream);

}  // namespace memplan::runtime
