#include "memory/replay.h"

#include <utility>

namespace memplan {

Replay::Replay(const ReplayOptions& options)
    : allocator_(make_allocator(options.config, options.driver)),
      pinned_(options.config),
      capacity_(options.driver.capacity),
      cap_(options.cap),
      obey_script_cap_(options.obey_script_cap),
      use_upper_bounds_(options.use_upper_bounds) {
  allocator_->set_cap(cap_);
}

void Replay::advance(const Trace& trace, std::size_t end) {
  for (; position_ < end && !failure_; ++position_) {
    const Event& event = trace.events[position_];
    switch (event.kind) {
      case EventKind::kAlloc:
        allocate(trace.allocations[event.allocation]);
        break;
      case EventKind::kFree:
        free(trace.allocations[event.allocation], event.allocation);
        break;
      case EventKind::kRecordStream:
        if (const auto handle = handles_[event.allocation]) {
          allocator_->record_stream(*handle, static_cast<StreamId>(event.value));
        }
        break;
      case EventKind::kSynchronize:
        allocator_->synchronize();
        break;
      case EventKind::kEmptyCache:
        allocator_->empty_cache();
        break;
      case EventKind::kSetLimit:
        if (obey_script_cap_) allocator_->set_cap(std::min(cap_, event.value));
        break;
      case EventKind::kStepEnd:
        break;
    }
  }
}

Bytes Replay::block_size(AllocationId id) const {
  if (id >= handles_.size()) return 0;
  const auto handle = handles_[id];
  return handle ? allocator_->block_size(*handle) : 0;
}

void Replay::allocate(const Allocation& allocation) {
  auto& handle = handles_.emplace_back();
  if (allocation.pinned) {
    pinned_.allocate(allocation.bytes);
    return;
  }
  const Bytes bytes = use_upper_bounds_ ? allocation.upper_bytes : allocation.bytes;
  if (bytes == 0) return;
  const Bytes peak_before = stats().allocated.peak;
  handle = allocator_->allocate(bytes, allocation.stream);
  if (handle) {
    if (stats().allocated.peak > peak_before) peak_event_ = position_;
  } else if (allocation.optional) {
    ++workspaces_declined_;
  } else {
    failure_ = Failure{.event = position_,
                       .requested = bytes,
                       .growth = allocator_->growth_for(bytes),
                       .allocated = stats().allocated.current,
                       .reserved = stats().reserved.current,
                       .limit = limit()};
  }
}

void Replay::free(const Allocation& allocation, AllocationId id) {
  if (allocation.pinned) {
    pinned_.free(allocation.bytes);
  } else if (const auto handle = std::exchange(handles_[id], std::nullopt)) {
    allocator_->free(*handle);
  }
}

Replay replay(const Trace& trace, const ReplayOptions& options) {
  Replay run(options);
  run.advance(trace);
  return run;
}

}  // namespace memplan
