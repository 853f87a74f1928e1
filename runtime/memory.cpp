#include "runtime/memory.h"

#include <cstring>
#include <string>
#include <utility>

#include "core/errors.h"
#include "runtime/host_pages.h"

namespace memplan::runtime {
namespace {

class FixedMemory final : public Memory {
 public:
  FixedMemory(MemoryKind kind, std::byte* data, Bytes bytes, std::function<void(Uses&)> release)
      : Memory(kind, bytes), data_(data), release_(std::move(release)) {}

  ~FixedMemory() override {
    if (!release_) return;
    without_throwing([this] {
      uses().settle_unknown();
      release_(uses());
    });
  }

  std::byte* lock() override { return data_; }

 private:
  std::byte* data_;
  std::function<void(Uses&)> release_;
};

std::shared_ptr<Memory> allocate_with(Device& device, MemoryKind kind, Bytes bytes,
                                      std::byte* (Device::*allocate)(Bytes),
                                      void (Device::*free)(std::byte*)) {
  check_size(bytes);
  if (bytes == 0) return fixed_memory(kind, nullptr, 0, {});
  std::byte* data = (device.*allocate)(bytes);
  return fixed_memory(kind, data, bytes, [&device, free, data](Uses& uses) {
    uses.synchronize();
    (device.*free)(data);
  });
}

}  // namespace

void Uses::replace(const Stream& stream, std::optional<Event> event) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(uses_, [&](const Use& use) {
    return use.stream == stream || (use.event && use.event->is_done());
  });
  uses_.push_back({stream, std::move(event)});
}

void Uses::add(const Stream& stream) { replace(stream, stream.mark()); }

void Uses::add_open(const Stream& stream) { replace(stream, std::nullopt); }

void Uses::add_unknown(Device& device) {
  const std::scoped_lock lock(mutex_);
  unknown_ = &device;
}

std::vector<Event> Uses::unfinished() {
  const std::scoped_lock lock(mutex_);
  std::vector<Event> events;
  for (Use& use : uses_) {
    if (!use.event) use.event = use.stream.mark();
    if (!use.event->is_done()) events.push_back(*use.event);
  }
  return events;
}

void Uses::precede(const Stream& stream) {
  for (const Event& event : unfinished()) {
    // Streams of the emulated device and of a real one cannot wait for each other.
    &event.device() == &stream.device() ? stream.wait(event) : event.synchronize();
  }
}

void Uses::synchronize() {
  for (const Event& event : unfinished()) event.synchronize();
}

void Uses::settle_unknown() {
  std::unique_lock lock(mutex_);
  Device* device = unknown_;
  lock.unlock();
  if (device != nullptr) device->synchronize();
}

std::shared_ptr<Memory> fixed_memory(MemoryKind kind, std::byte* data, Bytes bytes,
                                     std::function<void(Uses&)> release) {
  return std::make_shared<FixedMemory>(kind, data, bytes, std::move(release));
}

void check_size(Bytes bytes) {
  if (bytes < 0 || bytes > kMaxAllocation) {
    throw BadInput(std::to_string(bytes) + " bytes is no size from 0 to 16 TiB");
  }
}

std::shared_ptr<Memory> allocate_cpu(Bytes bytes) {
  check_size(bytes);
  if (bytes >= kLargeHostBlock) {
    std::byte* data = map_host_pages(bytes);
    return fixed_memory(MemoryKind::kCpu, data, bytes, [data, bytes](Uses& uses) {
      uses.synchronize();
      unmap_host_pages(data, bytes);
    });
  }
  return allocate_with(emulated_device(), MemoryKind::kCpu, bytes, &Device::allocate,
                       &Device::free);
}

std::shared_ptr<Memory> allocate_pinned(Device& device, Bytes bytes) {
  return allocate_with(device, MemoryKind::kPinned, bytes, &Device::allocate_pinned,
                       &Device::free_pinned);
}

std::shared_ptr<Memory> allocate_gpu(Device& device, Bytes bytes) {
  return allocate_with(device, MemoryKind::kGpu, bytes, &Device::allocate, &Device::free);
}

std::shared_ptr<Memory> allocate_from_pool(const Stream& stream, Bytes bytes) {
  check_size(bytes);
  if (bytes == 0) return fixed_memory(MemoryKind::kGpu, nullptr, 0, {});
  std::byte* data = stream.device().pool_allocate(bytes, stream.handle());
  auto memory = fixed_memory(MemoryKind::kGpu, data, bytes, [stream, data, bytes](Uses& uses) {
    uses.precede(stream);
    stream.device().pool_free(data, bytes, stream.handle());
  });
  memory->uses().add(stream);
  return memory;
}

void copy(const std::shared_ptr<Memory>& to, const std::shared_ptr<Memory>& from, Bytes bytes,
          const Stream& stream) {
  if (bytes < 0 || bytes > std::min(to->bytes(), from->bytes())) {
    throw BadInput("a copy is larger than its source or its destination");
  }
  if (bytes == 0 || to == from) return;
  const Locked target(to);
  const Locked source(from);
  to->uses().precede(stream);
  from->uses().precede(stream);
  // CUDA may read pageable memory, or copy between host buffers, before the stream gets there.
  const bool on_host = to->kind() != MemoryKind::kGpu && from->kind() != MemoryKind::kGpu;
  const bool from_pageable = from->kind() == MemoryKind::kCpu;
  if (on_host) to->uses().synchronize();
  if (on_host || from_pageable) from->uses().synchronize();
  stream.device().copy(target.data(), source.data(), bytes, stream.handle());
  to->uses().add(stream);
  from->uses().add(stream);
}

void zero(const std::shared_ptr<Memory>& memory, Bytes bytes, const Stream& stream) {
  if (bytes < 0 || bytes > memory->bytes()) throw BadInput("more is zeroed than the memory holds");
  if (bytes == 0) return;
  const Locked locked(memory);
  if (memory->kind() == MemoryKind::kGpu) {
    memory->uses().precede(stream);
    stream.device().zero(locked.data(), bytes, stream.handle());
    memory->uses().add(stream);
  } else {
    memory->uses().synchronize();
    std::memset(locked.data(), 0, static_cast<std::size_t>(bytes));
  }
}

}  // namespace memplan::runtime
