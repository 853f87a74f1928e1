#pragma once

#include "ops/gpu_profile.h"
#include "planner/single_gpu/choices.h"
#include "planner/timeline.h"

namespace memplan::planner {

// Seconds that the executor takes on the host, fitted to bench/planned_jobs.py.
// They count where the host cannot stay ahead of the GPU.
namespace python {
inline constexpr double kFollowOp = 3e-6;
inline constexpr double kSave = 9e-6;
inline constexpr double kUnpack = 6e-6;
inline constexpr double kPrepareRecompute = 6e-6;
inline constexpr double kRecompute = 25e-6;
inline constexpr double kOffload = 130e-6;
inline constexpr double kCopy = 130e-6;
inline constexpr double kUpdateChunk = 250e-6;
inline constexpr double kUpdateTensor = 80e-6;
inline constexpr double kPageWeight = 450e-6;
}  // namespace python

// What one option takes, before its memory is cut into slots.
struct Cost {
  Load load;
  std::vector<Hold> holds;
  Bytes host_bytes = 0;

  void copy(Period period, Bytes to_device, Bytes to_host, const GpuProfile& gpu) {
    load.on(period, Lane::kToDevice) +=
        static_cast<double>(to_device) / gpu.to_device_gb_per_second * 1e-9;
    load.on(period, Lane::kToHost) +=
        static_cast<double>(to_host) / gpu.to_host_gb_per_second * 1e-9;
    load.on(period, Lane::kBothWays) +=
        static_cast<double>(to_device + to_host) / gpu.both_ways_gb_per_second * 1e-9;
  }
};

// The step that the search plans for: the one that holds most.
struct Step {
  const Timeline& timeline;
  const Survey& survey;
  const GpuProfile& gpu;
  std::int64_t begin = 0;
  std::int64_t end = 0;
  std::int64_t update_begin = 0;

  [[nodiscard]] bool contains(std::int64_t event) const { return begin <= event && event < end; }
  [[nodiscard]] double on_host(double seconds) const { return seconds * host_slowness(gpu); }
};

}  // namespace memplan::planner
