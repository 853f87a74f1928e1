// What one option costs in time and memory, and the costs that the options for activations and for
// the model's state both use.
#pragma once

#include "ops/gpu_profile.h"
#include "planner/executor_time.h"
#include "planner/single_gpu/choices.h"
#include "planner/timeline.h"
#include "planner/transfer_time.h"

namespace memplan::planner {

// The time that one option adds to each lane, and the memory that it holds. The search later turns
// `holds` into a peak for each interval of the step.
struct Cost {
  Load load;
  std::vector<Hold> holds;
  Bytes host_bytes = 0;

  // Adds the time of copying these bytes over PCIe.
  void copy(Period period, Bytes to_device, Bytes to_host, const GpuProfile& gpu) {
    load.on(period, Lane::kToDevice) +=
        transfer_seconds_at_gb(static_cast<double>(to_device), gpu.to_device_gb_per_second);
    load.on(period, Lane::kToHost) +=
        transfer_seconds_at_gb(static_cast<double>(to_host), gpu.to_host_gb_per_second);
    load.on(period, Lane::kBothWays) += transfer_seconds_at_gb(
        static_cast<double>(to_device + to_host), gpu.both_ways_gb_per_second);
  }
};

}  // namespace memplan::planner
