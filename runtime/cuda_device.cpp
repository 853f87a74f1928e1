#include <bit>
#include <limits>
#include <map>
#include <mutex>
#include <thread>

#include "core/errors.h"
#include "runtime/cuda_driver.h"
#include "runtime/device.h"
#include "runtime/host_pages.h"

namespace memplan::runtime {
namespace {

const cuda::Driver& driver() {
  static const cuda::Driver loaded;
  return loaded;
}

// Makes a context current for one call. A thread that had another gets it back.
class InContext {
 public:
  explicit InContext(void* context) : ours_(context) {
    driver().get_context(&previous_);
    if (previous_ != ours_) driver().set_context(ours_);
  }
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext() {
    if (previous_ == ours_ || previous_ == nullptr) return;
    without_throwing([&] { driver().set_context(previous_); });
  }

  const cuda::Driver* operator->() const { return &driver(); }

 private:
  void* ours_;
  void* previous_ = nullptr;
};

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int ordinal) : location_{.device = ordinal} {
    int device = 0;
    try {
      driver().init(0);
      driver().get_device(&device, ordinal);
    } catch (const Error& error) {
      throw Unsupported("cannot use cuda:" + std::to_string(ordinal) + ": " + error.what());
    }
    driver().retain_context(&context_, device);
  }

  [[nodiscard]] int ordinal() const override { return location_.device; }
  void synchronize() override { api()->synchronize(); }

  StreamHandle create_stream() override {
    StreamHandle stream = nullptr;
    api()->create_stream(&stream, cuda::kStreamNonBlocking);
    return stream;
  }
  void destroy_stream(StreamHandle stream) override { api()->destroy_stream(stream); }
  void synchronize_stream(StreamHandle stream) override { api()->synchronize_stream(stream); }

  EventHandle create_event() override {
    EventHandle event = nullptr;
    api()->create_event(&event, cuda::kEventWithoutTiming);
    return event;
  }
  void destroy_event(EventHandle event) override { api()->destroy_event(event); }
  void record(EventHandle event, StreamHandle stream) override { api()->record(event, stream); }
  void wait(StreamHandle stream, EventHandle event) override { api()->wait(stream, event, 0); }
  void synchronize_event(EventHandle event) override { api()->synchronize_event(event); }

  bool is_done(EventHandle event) override {
    const int status = api()->query_event.status(event);
    if (status != cuda::kNotReady) cuda::check(status, "cuEventQuery");
    return status != cuda::kNotReady;
  }

  void copy(std::byte* to, const std::byte* from, Bytes bytes, StreamHandle stream) override {
    api()->copy(to, from, bytes, stream);
  }
  void zero(std::byte* memory, Bytes bytes, StreamHandle stream) override {
    api()->fill(memory, 0, bytes, stream);
  }
  void delay(StreamHandle stream, std::chrono::microseconds time) override {
    const auto sleep = [](void* count) {
      std::this_thread::sleep_for(std::chrono::microseconds(std::bit_cast<std::int64_t>(count)));
    };
    api()->call_on_host(stream, sleep, std::bit_cast<void*>(std::int64_t{time.count()}));
  }

  std::byte* allocate_pinned(Bytes bytes) override {
    std::byte* memory = bytes >= kLargeHostBlock ? pin_own_pages(bytes) : nullptr;
    if (memory == nullptr) api()->allocate_pinned(&memory, bytes, cuda::kHostMemoryPortable);
    return memory;
  }
  void free_pinned(std::byte* memory) override {
    std::unique_lock lock(mutex_);
    const auto own = own_pages_.extract(memory);
    lock.unlock();
    if (own.empty()) return api()->free_pinned(memory);
    api()->unpin(memory);
    unmap_host_pages(memory, own.mapped());
  }

  std::byte* allocate(Bytes bytes) override {
    std::byte* memory = nullptr;
    api()->allocate(&memory, bytes);
    return memory;
  }
  void free(std::byte* memory) override { api()->free(memory); }

  std::byte* pool_allocate(Bytes bytes, StreamHandle stream) override {
    std::byte* memory = nullptr;
    api()->pool_allocate(&memory, bytes, pool(), stream);
    return memory;
  }
  void pool_free(std::byte* memory, Bytes /*bytes*/, StreamHandle stream) override {
    api()->pool_free(memory, stream);
  }
  PoolUsage pool_usage() override {
    PoolUsage usage;
    api()->get_pool_attribute(pool(), cuda::kPoolUsed, &usage.used);
    api()->get_pool_attribute(pool(), cuda::kPoolReserved, &usage.reserved);
    return usage;
  }
  void pool_trim(Bytes keep) override { api()->trim_pool(pool(), keep); }

  Bytes granularity() override {
    const cuda::AllocationProperties properties{.location = location_};
    Bytes bytes = 0;
    api()->granularity(&bytes, &properties, 0);
    return bytes;
  }
  std::byte* reserve_addresses(Bytes bytes) override {
    std::byte* base = nullptr;
    api()->reserve_addresses(&base, bytes, 0, nullptr, 0);
    return base;
  }
  void free_addresses(std::byte* base, Bytes bytes) override { api()->free_addresses(base, bytes); }

  void map(std::byte* address, Bytes bytes) override {
    const PageHandle page = create_page(bytes);
    const int status = try_to_map(address, {&page, 1}, bytes);
    // The mapping keeps the page alive, so its handle can go at once.
    release_page(page, bytes);
    cuda::check(status, "cuMemMap");
  }
  void unmap(std::byte* address, Bytes bytes) override { api()->unmap(address, bytes); }

  PageHandle create_page(Bytes bytes) override {
    const cuda::AllocationProperties properties{.location = location_};
    PageHandle page = 0;
    api()->create_pages(&page, bytes, &properties, 0);
    return page;
  }
  void release_page(PageHandle page, Bytes /*bytes*/) override { api()->release_pages(page); }
  void map_pages(std::byte* address, std::span<const PageHandle> pages, Bytes each) override {
    cuda::check(try_to_map(address, pages, each), "cuMemMap");
  }

 private:
  [[nodiscard]] InContext api() const { return InContext(context_); }

  // The driver's own allocation takes its page faults on one thread. Null where the driver cannot
  // pin memory that it did not allocate.
  std::byte* pin_own_pages(Bytes bytes) {
    std::byte* memory = map_host_pages(bytes);
    prepare_for_pinning(memory, bytes);
    if (api()->pin.status(memory, bytes, cuda::kHostMemoryPortable) != cuda::kSuccess) {
      unmap_host_pages(memory, bytes);
      return nullptr;
    }
    const std::scoped_lock lock(mutex_);
    own_pages_[memory] = bytes;
    return memory;
  }

  // Returns the driver's status, and leaves nothing mapped if that is an error.
  int try_to_map(std::byte* address, std::span<const PageHandle> pages, Bytes each) {
    const cuda::Access access{.location = location_};
    int status = cuda::kSuccess;
    Bytes mapped = 0;
    for (const PageHandle page : pages) {
      status = api()->map.status(address + mapped, each, 0, page, 0);
      if (status != cuda::kSuccess) break;
      mapped += each;
    }
    if (status == cuda::kSuccess) status = api()->set_access.status(address, mapped, &access, 1);
    for (Bytes at = 0; status != cuda::kSuccess && at < mapped; at += each)
      unmap(address + at, each);
    return status;
  }

  void* pool() {
    std::call_once(pool_made_, [this] {
      const cuda::PoolProperties properties{.location = location_};
      auto keep_everything = std::numeric_limits<std::uint64_t>::max();
      api()->create_pool(&pool_, &properties);
      api()->set_pool_attribute(pool_, cuda::kPoolReleaseThreshold, &keep_everything);
    });
    return pool_;
  }

  cuda::Location location_;
  void* context_ = nullptr;
  std::once_flag pool_made_;
  void* pool_ = nullptr;
  std::mutex mutex_;
  std::map<std::byte*, Bytes> own_pages_;
};

}  // namespace

Device& cuda_device(int ordinal) {
  static std::mutex mutex;
  static auto* const devices = new std::map<int, CudaDevice>;
  const std::scoped_lock lock(mutex);
  return devices->try_emplace(ordinal, ordinal).first->second;
}

}  // namespace memplan::runtime
