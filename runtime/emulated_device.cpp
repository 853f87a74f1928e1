#include <sys/mman.h>

#include <bit>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "core/errors.h"
#include "runtime/device.h"

namespace memplan::runtime {
namespace {

// Runs its tasks in order, on a thread that lasts only while there are any.
class Queue : public std::enable_shared_from_this<Queue> {
 public:
  void push(std::function<void()> task) {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    if (pushed_++ == done_) std::thread([self = shared_from_this()] { self->drain(); }).detach();
  }

  std::int64_t pushed() {
    const std::scoped_lock lock(mutex_);
    return pushed_;
  }

  bool has_done(std::int64_t count) {
    const std::scoped_lock lock(mutex_);
    return done_ >= count;
  }

  void wait_for(std::int64_t count) {
    std::unique_lock lock(mutex_);
    progress_.wait(lock, [&] { return done_ >= count; });
  }

 private:
  void drain() {
    std::unique_lock lock(mutex_);
    while (!tasks_.empty()) {
      const std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
      lock.lock();
      ++done_;
      progress_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable progress_;
  std::deque<std::function<void()>> tasks_;
  std::int64_t pushed_ = 0;
  std::int64_t done_ = 0;
};

// A point in a queue.
struct Mark {
  std::shared_ptr<Queue> queue;
  std::int64_t count = 0;

  [[nodiscard]] bool is_done() const { return !queue || queue->has_done(count); }
  void wait() const {
    if (queue) queue->wait_for(count);
  }
};

[[noreturn]] void fail(Bytes bytes) {
  throw OutOfMemory("the host has no room for " + std::to_string(bytes) + " bytes");
}

std::byte* remap(std::byte* address, Bytes bytes, int protection) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | (address != nullptr ? MAP_FIXED : 0);
  void* mapped = mmap(address, static_cast<std::size_t>(bytes), protection, flags, -1, 0);
  if (mapped == MAP_FAILED) fail(bytes);
  return static_cast<std::byte*>(mapped);
}

class EmulatedDevice final : public Device {
 public:
  [[nodiscard]] int ordinal() const override { return -1; }

  void synchronize() override {
    std::unique_lock lock(mutex_);
    std::vector<Mark> marks = abandoned_;
    for (const auto& [handle, queue] : queues_) marks.push_back({queue, queue->pushed()});
    lock.unlock();
    for (const Mark& mark : marks) mark.wait();
  }

  StreamHandle create_stream() override {
    const auto queue = std::make_shared<Queue>();
    const std::scoped_lock lock(mutex_);
    queues_[queue.get()] = queue;
    return queue.get();
  }
  void destroy_stream(StreamHandle stream) override {
    Mark last = now(stream);
    const std::scoped_lock lock(mutex_);
    std::erase_if(abandoned_, std::mem_fn(&Mark::is_done));
    abandoned_.push_back(std::move(last));
    queues_.erase(stream);
  }
  void synchronize_stream(StreamHandle stream) override { now(stream).wait(); }

  EventHandle create_event() override { return new Mark; }
  void destroy_event(EventHandle event) override { delete static_cast<Mark*>(event); }
  void record(EventHandle event, StreamHandle stream) override {
    Mark mark = now(stream);
    const std::scoped_lock lock(mutex_);
    *static_cast<Mark*>(event) = std::move(mark);
  }
  void wait(StreamHandle stream, EventHandle event) override {
    if (!is_done(event)) queue_of(stream)->push([mark = mark_of(event)] { mark.wait(); });
  }
  bool is_done(EventHandle event) override { return mark_of(event).is_done(); }
  void synchronize_event(EventHandle event) override { mark_of(event).wait(); }

  void copy(std::byte* to, const std::byte* from, Bytes bytes, StreamHandle stream) override {
    queue_of(stream)->push([=] { std::memcpy(to, from, static_cast<std::size_t>(bytes)); });
  }
  void zero(std::byte* memory, Bytes bytes, StreamHandle stream) override {
    queue_of(stream)->push([=] { std::memset(memory, 0, static_cast<std::size_t>(bytes)); });
  }
  void delay(StreamHandle stream, std::chrono::microseconds time) override {
    queue_of(stream)->push([=] { std::this_thread::sleep_for(time); });
  }

  std::byte* allocate_pinned(Bytes bytes) override { return allocate(bytes); }
  void free_pinned(std::byte* memory) override { free(memory); }
  std::byte* allocate(Bytes bytes) override {
    void* memory = std::aligned_alloc(256, static_cast<std::size_t>(round_up(bytes, 256)));
    if (memory == nullptr) fail(bytes);
    return static_cast<std::byte*>(memory);
  }
  void free(std::byte* memory) override { std::free(memory); }

  // The host's allocator supplies the memory. Only the usage figures imitate the driver's pool,
  // which reserves in pages of 32 MiB.
  std::byte* pool_allocate(Bytes bytes, StreamHandle /*stream*/) override {
    std::byte* memory = allocate(bytes);
    const std::scoped_lock lock(mutex_);
    pool_.used += bytes;
    pool_.reserved = std::max(pool_.reserved, round_up(pool_.used, kPoolPage));
    return memory;
  }
  void pool_free(std::byte* memory, Bytes bytes, StreamHandle stream) override {
    queue_of(stream)->push([=] { std::free(memory); });
    const std::scoped_lock lock(mutex_);
    pool_.used -= bytes;
  }
  PoolUsage pool_usage() override {
    const std::scoped_lock lock(mutex_);
    return pool_;
  }
  void pool_trim(Bytes keep) override {
    const std::scoped_lock lock(mutex_);
    pool_.reserved = std::min(pool_.reserved, round_up(std::max(keep, pool_.used), kPoolPage));
  }

  Bytes granularity() override { return 64 * kKiB; }
  std::byte* reserve_addresses(Bytes bytes) override { return remap(nullptr, bytes, PROT_NONE); }
  void free_addresses(std::byte* base, Bytes bytes) override {
    munmap(base, static_cast<std::size_t>(bytes));
  }
  void map(std::byte* address, Bytes bytes) override {
    remap(address, bytes, PROT_READ | PROT_WRITE);
  }
  void unmap(std::byte* address, Bytes bytes) override { remap(address, bytes, PROT_NONE); }

  // A page is a shared mapping, which mremap copies when it is told to move none of it.
  PageHandle create_page(Bytes bytes) override {
    void* page = mmap(nullptr, static_cast<std::size_t>(bytes), PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED) fail(bytes);
    return std::bit_cast<PageHandle>(page);
  }
  void release_page(PageHandle page, Bytes bytes) override {
    free_addresses(std::bit_cast<std::byte*>(page), bytes);
  }
  void map_pages(std::byte* address, std::span<const PageHandle> pages, Bytes each) override {
    for (Bytes mapped = 0; const PageHandle page : pages) {
      if (mremap(std::bit_cast<void*>(page), 0, static_cast<std::size_t>(each),
                 MREMAP_MAYMOVE | MREMAP_FIXED, address + mapped) == MAP_FAILED) {
        if (mapped > 0) unmap(address, mapped);
        fail(each);
      }
      mapped += each;
    }
  }

 private:
  static constexpr Bytes kPoolPage = 32 * kMiB;

  std::shared_ptr<Queue> queue_of(StreamHandle stream) {
    const std::scoped_lock lock(mutex_);
    const auto found = queues_.find(stream);
    if (found == queues_.end()) throw BadInput("that is not a stream of the emulated device");
    return found->second;
  }

  Mark now(StreamHandle stream) {
    const auto queue = queue_of(stream);
    return {queue, queue->pushed()};
  }

  Mark mark_of(EventHandle event) {
    const std::scoped_lock lock(mutex_);
    return *static_cast<Mark*>(event);
  }

  std::mutex mutex_;
  std::map<StreamHandle, std::shared_ptr<Queue>> queues_{{nullptr, std::make_shared<Queue>()}};
  std::vector<Mark> abandoned_;  // the last work of destroyed streams
  PoolUsage pool_;
};

}  // namespace

Device& emulated_device() {
  static auto* const device = new EmulatedDevice;
  return *device;
}

}  // namespace memplan::runtime
