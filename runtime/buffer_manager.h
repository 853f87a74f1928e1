// Allocates, copies and zeroes arrays on one stream.
#pragma once

#include "runtime/array.h"

namespace memplan::runtime {

// GPU memory comes from the device's pool. Synchronize the stream before reading a result on the
// host.
class BufferManager {
 public:
  explicit BufferManager(Stream stream, bool trim_on_destruction = false)
      : stream_(std::move(stream)), trim_on_destruction_(trim_on_destruction) {}
  BufferManager(const BufferManager&) = delete;
  BufferManager& operator=(const BufferManager&) = delete;
  ~BufferManager();

  [[nodiscard]] Array allocate(MemoryKind kind, Shape shape, ElementType type) const;
  void copy(const Array& source, const Array& target) const { target.copy_from(source, stream_); }
  // A new array of that kind, with the source's contents.
  [[nodiscard]] Array copy_from(const Array& source, MemoryKind kind) const;
  void zero(const Array& array) const { array.zero(stream_); }

  [[nodiscard]] PoolUsage pool_usage() const { return stream_.device().pool_usage(); }
  // Gives the pool's unused memory back to the driver, but keeps at least `keep` bytes. It first
  // waits for the stream, since the stream's frees take effect only then.
  void trim_pool_to(Bytes keep) const;
  [[nodiscard]] const Stream& stream() const { return stream_; }

 private:
  Stream stream_;
  bool trim_on_destruction_;
};

}  // namespace memplan::runtime
