// Turns the allocations and frees of one real call of an op into the steps of a footprint.
#pragma once

#include <c10/core/Allocator.h>

#include <unordered_map>

#include "ops/footprint.h"

namespace memplan {

// LibTorch's profiler hook tells it of each allocation and free on one device.
class AllocationLog final : public c10::MemoryReportingInfoBase {
 public:
  // `operands` are the blocks that exist already and that the op might free.
  AllocationLog(c10::Device device, std::unordered_map<const void*, Bytes> operands);

  void reportMemoryUsage(void* pointer, std::int64_t change, std::size_t allocated,
                         std::size_t reserved, c10::Device device) override;
  void reportOutOfMemory(std::int64_t /*bytes*/, std::size_t /*allocated*/,
                         std::size_t /*reserved*/, c10::Device /*device*/) override {
    ran_short_ = true;
  }
  [[nodiscard]] bool memoryProfilingEnabled() const override { return true; }

  // Call it after the op. It adds a step if the allocator has released cached memory since the last
  // allocation or free.
  void finish();

  [[nodiscard]] const std::vector<Step>& steps() const { return steps_; }
  // The live block at `pointer`, or -1.
  [[nodiscard]] int block_at(const void* pointer) const;
  // Whether an allocation failed, even if the kernel then made do without it.
  [[nodiscard]] bool ran_short() const { return ran_short_; }

 private:
  struct Live {
    int block;
    Bytes bytes;
  };

  c10::Device device_;
  std::unordered_map<const void*, Bytes> operands_;
  std::unordered_map<const void*, Live> live_;
  std::vector<Step> steps_;
  Bytes requested_ = 0;
  std::int64_t segments_freed_ = 0;
  int blocks_ = 0;
  bool ran_short_ = false;
};

}  // namespace memplan
