#include "runtime/arena.h"

#include <string>

#include "core/errors.h"

namespace memplan::runtime {
namespace {

constexpr Bytes kHostBufferBytes = 16 * kMiB;

// Larger pages map faster, so the size is chosen to give a full arena about a thousand of them.
Bytes page_for(Device& device, Bytes cap) {
  check_size(cap);
  if (cap < device.granularity()) {
    throw BadInput("an arena's cap must be " + std::to_string(device.granularity()) +
                   " bytes or more");
  }
  return std::max<Bytes>(1, std::min(cap / 1024, 64 * kMiB) / device.granularity()) *
         device.granularity();
}

}  // namespace

class Arena::Block final : public Memory {
 public:
  Block(std::shared_ptr<Arena> arena, Allocator::Handle handle, Bytes bytes)
      : Memory(MemoryKind::kGpu, bytes), arena_(std::move(arena)), handle_(handle) {}

  ~Block() override {
    without_throwing([this] {
      uses().settle_unknown();
      std::vector<Event> unfinished = uses().unfinished();
      const std::scoped_lock guard(arena_->mutex_);
      arena_->returned_.push_back({handle_, std::move(unfinished)});
      arena_->collect(false);
      arena_->note("free", bytes());
    });
  }

  std::byte* lock() override {
    const std::scoped_lock guard(arena_->mutex_);
    arena_->model_.set_pinned(handle_, ++locks_ > 0);
    return arena_->base_ + arena_->model_.address(handle_);
  }

  void unlock() override {
    const std::scoped_lock guard(arena_->mutex_);
    arena_->model_.set_pinned(handle_, --locks_ > 0);
  }

 private:
  std::shared_ptr<Arena> arena_;
  Allocator::Handle handle_;
  int locks_ = 0;
};

Arena::Arena(Device& device, Bytes cap, bool keeps_log)
    : device_(device),
      stream_(device),
      page_(page_for(device, cap)),
      cap_(cap / page_ * page_),
      keeps_log_(keeps_log),
      host_buffer_(allocate_pinned(device, std::min(cap_, kHostBufferBytes))),
      model_(cap_, page_),
      base_(device.reserve_addresses(cap_)) {}

Arena::~Arena() {
  without_throwing([this] {
    trim(false);
    device_.free_addresses(base_, cap_);
  });
}

std::shared_ptr<Memory> Arena::allocate(Bytes bytes) {
  check_size(bytes);
  if (bytes == 0) return fixed_memory(MemoryKind::kGpu, nullptr, 0, {});
  const std::scoped_lock lock(mutex_);
  collect(false);
  // Waiting for freed blocks is cheaper than moving the others.
  if (model_.stats().reserved.current + bytes > cap_) collect(true);
  std::optional<Allocator::Handle> handle = place(bytes);
  if (!handle) {
    // The card may be full before the cap is reached, so try again within the pages already mapped.
    collect(true);
    model_.set_cap(mapped_);
    model_.empty_cache();
    handle = place(bytes);
    model_.set_cap(kUnlimited);
    match_pages();
  }
  note(handle ? "allocate" : "refuse", bytes);
  if (!handle) {
    throw OutOfMemory("the arena has no room for " + std::to_string(bytes) +
                      " bytes: " + std::to_string(model_.stats().allocated.current) + " of " +
                      std::to_string(cap_) + " are in use, and exported blocks cannot move");
  }
  return std::make_shared<Block>(shared_from_this(), *handle, bytes);
}

std::optional<Allocator::Handle> Arena::place(Bytes bytes) {
  const auto handle = model_.allocate(bytes, 0, {});
  make_moves();
  try {
    if (handle) match_pages();
    return handle;
  } catch (const OutOfMemory&) {
    model_.free(*handle);
    return std::nullopt;
  }
}

void Arena::trim(bool compact) {
  const std::scoped_lock lock(mutex_);
  collect(true);
  if (compact) model_.compact();
  make_moves();
  model_.empty_cache();
  match_pages();
  note(compact ? "compact" : "trim", 0);
}

void Arena::collect(bool wait) {
  std::erase_if(returned_, [&](const Returned& block) {
    if (wait) std::ranges::for_each(block.unfinished, &Event::synchronize);
    if (!std::ranges::all_of(block.unfinished, &Event::is_done)) return false;
    model_.free(block.handle);
    return true;
  });
}

void Arena::make_moves() {
  const std::vector<CompactingAllocator::Move> moves = model_.take_moves();
  if (moves.empty()) return;
  device_.synchronize();
  const auto copy = [&](std::byte* to, const std::byte* from, Bytes bytes) {
    device_.copy(to, from, bytes, stream_.handle());
  };
  for (const auto& [block, from, to, size] : moves) {
    // A copy's source and target must not overlap, so a block moves in pieces no larger than the
    // distance that it moves. If that would take over 1,024 pieces, it goes through the host.
    const bool through_host = size / (from - to) > 1024;
    const Bytes piece = through_host ? host_buffer_->bytes() : from - to;
    for (Bytes done = 0; done < size; done += piece) {
      const Bytes bytes = std::min(piece, size - done);
      std::byte* source = base_ + from + done;
      if (through_host)
        copy(host_buffer_->lock(), std::exchange(source, host_buffer_->lock()), bytes);
      copy(base_ + to + done, source, bytes);
    }
    moved_ += size;
  }
  stream_.synchronize();
}

void Arena::match_pages() {
  const Bytes wanted = model_.stats().reserved.current;
  for (; mapped_ < wanted; mapped_ += page_) device_.map(base_ + mapped_, page_);
  if (mapped_ > wanted) device_.synchronize();
  for (; mapped_ > wanted; mapped_ -= page_) device_.unmap(base_ + mapped_ - page_, page_);
}

void Arena::note(std::string_view action, Bytes bytes) {
  const PoolUsage now{mapped_, model_.stats().allocated.current};
  if (keeps_log_) log_.push_back({action, bytes, std::exchange(moved_, 0), now});
}

PoolUsage Arena::usage() {
  const std::scoped_lock lock(mutex_);
  collect(false);
  return {mapped_, model_.stats().allocated.current};
}

std::vector<ArenaEntry> Arena::log() {
  const std::scoped_lock lock(mutex_);
  return log_;
}

}  // namespace memplan::runtime
