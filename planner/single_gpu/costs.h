// What one option costs in time and memory, and the costs that the options for activations and for
// the model's state both use.
#pragma once

#include "ops/gpu_profile.h"
#include "planner/single_gpu/choices.h"
#include "planner/timeline.h"
#include "planner/transfer_time.h"

namespace memplan::planner {

// Seconds that the executor takes on the reference host, from bench/executor_overhead.py and
// bench/planned_jobs.py. They slow a step only where the host cannot stay ahead of the GPU.
namespace python {
inline constexpr double kFollowOp = 3e-6;          // to follow one op of the forward pass
inline constexpr double kSave = 9e-6;              // to take over one saved tensor
inline constexpr double kUnpack = 6e-6;            // to hand it to the backward pass
inline constexpr double kPrepareRecompute = 6e-6;  // to note how to make one value again
inline constexpr double kRecompute = 25e-6;        // to make it again
inline constexpr double kOffload = 70e-6;          // to send one activation away, or to fetch it
inline constexpr double kCopy = 60e-6;             // to start one copy
inline constexpr double kUpdateChunk = 250e-6;     // to update a chunk
inline constexpr double kUpdateTensor = 55e-6;     // and for each tensor in it
inline constexpr double kPageWeight = 220e-6;      // to use one weight on the host, in each pass
}  // namespace python

// A backward pass is taken to last this many times as long as its forward pass.
inline constexpr double kBackwardPerForward = 2;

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
