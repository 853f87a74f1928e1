#include "ops/probe/allocation_log.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <utility>

namespace memplan {
namespace {

c10::CachingDeviceAllocator::DeviceStats stats_of(c10::Device device) {
  if (device.is_cpu()) return {};
  return c10::getDeviceAllocator(device.type())->getDeviceStats(device.index());
}

}  // namespace

AllocationLog::AllocationLog(c10::Device device, std::unordered_map<const void*, Bytes> operands)
    : device_(device),
      operands_(std::move(operands)),
      requested_(stats_of(device).requested_bytes[0].current),
      segments_freed_(stats_of(device).num_device_free) {}

void AllocationLog::reportMemoryUsage(void* pointer, std::int64_t change, std::size_t /*allocated*/,
                                      std::size_t /*reserved*/, c10::Device device) {
  if (device.type() != device_.type()) return;
  finish();
  if (change > 0) {
    // CUDA reports the block's rounded size, so the requested size is taken from the change in the
    // allocator's total.
    const Bytes bytes =
        device.is_cpu() ? change : stats_of(device_).requested_bytes[0].current - requested_;
    requested_ += bytes;
    live_[pointer] = {blocks_++, bytes};
    steps_.push_back({.bytes = bytes, .upper_bytes = bytes});
  } else if (const auto freed = live_.extract(pointer)) {
    requested_ -= freed.mapped().bytes;
    steps_.push_back({.kind = StepKind::kFree, .block = freed.mapped().block});
  } else if (const auto operand = operands_.extract(pointer)) {
    requested_ -= operand.mapped();
  }
}

void AllocationLog::finish() {
  const std::int64_t freed = stats_of(device_).num_device_free;
  if (std::exchange(segments_freed_, freed) != freed)
    steps_.push_back({.kind = StepKind::kEmptyCache});
}

int AllocationLog::block_at(const void* pointer) const {
  const auto found = live_.find(pointer);
  return found == live_.end() ? -1 : found->second.block;
}

}  // namespace memplan
