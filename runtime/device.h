// The interface between the runtime and a GPU, which the CUDA driver and an emulated device
// implement.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <span>

#include "core/bytes.h"

namespace memplan::runtime {

// The same handles as the CUDA driver's. A null stream is the default one.
using StreamHandle = void*;
using EventHandle = void*;
using PageHandle = std::uint64_t;

struct PoolUsage {
  Bytes reserved = 0;
  Bytes used = 0;

  [[nodiscard]] Bytes free() const { return reserved - used; }
};

// All that the runtime asks of a GPU. Any thread may call it. It throws OutOfMemory or Error.
class Device {
 public:
  virtual ~Device() = default;

  // The CUDA device's number, or -1 for the emulated one.
  [[nodiscard]] virtual int ordinal() const = 0;
  virtual void synchronize() = 0;

  // These streams do not wait for the default one. Work that is queued still runs after its stream
  // or event is destroyed.
  virtual StreamHandle create_stream() = 0;
  virtual void destroy_stream(StreamHandle stream) = 0;
  virtual void synchronize_stream(StreamHandle stream) = 0;
  virtual EventHandle create_event() = 0;
  virtual void destroy_event(EventHandle event) = 0;
  virtual void record(EventHandle event, StreamHandle stream) = 0;
  virtual void wait(StreamHandle stream, EventHandle event) = 0;
  virtual bool is_done(EventHandle event) = 0;
  virtual void synchronize_event(EventHandle event) = 0;

  // Copies between any two kinds of memory. The source and the target must not overlap.
  virtual void copy(std::byte* to, const std::byte* from, Bytes bytes, StreamHandle stream) = 0;
  virtual void zero(std::byte* device_memory, Bytes bytes, StreamHandle stream) = 0;
  // Holds a stream up, to bring out races in tests.
  virtual void delay(StreamHandle stream, std::chrono::microseconds time) = 0;

  virtual std::byte* allocate_pinned(Bytes bytes) = 0;
  virtual void free_pinned(std::byte* memory) = 0;
  virtual std::byte* allocate(Bytes bytes) = 0;
  virtual void free(std::byte* memory) = 0;

  // The device's one stream-ordered pool, which keeps what is freed until it is trimmed.
  virtual std::byte* pool_allocate(Bytes bytes, StreamHandle stream) = 0;
  virtual void pool_free(std::byte* memory, Bytes bytes, StreamHandle stream) = 0;
  virtual PoolUsage pool_usage() = 0;
  virtual void pool_trim(Bytes keep) = 0;

  // Virtual memory, in multiples of the granularity. Each unmap() must match one earlier map().
  virtual Bytes granularity() = 0;
  virtual std::byte* reserve_addresses(Bytes bytes) = 0;
  virtual void free_addresses(std::byte* base, Bytes bytes) = 0;
  virtual void map(std::byte* address, Bytes bytes) = 0;
  virtual void unmap(std::byte* address, Bytes bytes) = 0;

  // Pages that can be mapped at several addresses at once. A page lasts until it is released and
  // unmapped everywhere. map_pages() maps all of them side by side, or none; each takes one
  // unmap().
  virtual PageHandle create_page(Bytes bytes) = 0;
  virtual void release_page(PageHandle page, Bytes bytes) = 0;
  virtual void map_pages(std::byte* address, std::span<const PageHandle> pages, Bytes each) = 0;
};

// Loads the driver on first use, and throws Unsupported if there is none. Shares the device's
// primary context with PyTorch and others. Devices live as long as the process.
Device& cuda_device(int ordinal = 0);

// A device made of host memory and a thread for each stream, which runs the same logic with no GPU.
Device& emulated_device();

// For destructors, which cannot throw: runs `action`, and prints its error if it has one.
template <class Action>
void without_throwing(const Action& action) noexcept {
  try {
    action();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "memplan: %s\n", error.what());
  }
}

}  // namespace memplan::runtime
