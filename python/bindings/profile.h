// Converts a GPU profile from and to memplan._formats.gpu_profile.GpuProfile.
#pragma once

#include "ops/gpu_profile.h"
#include "python/bindings/records.h"

namespace memplan::bindings {

template <>
struct Fields<GpuProfile> {
  static void visit(auto& gpu, const auto& field) {
    field("name", gpu.name);
    field("device_name", gpu.device_name);
    field("major", gpu.major);
    field("minor", gpu.minor);
    field("multiprocessors", gpu.multiprocessors);
    field("threads_per_multiprocessor", gpu.threads_per_multiprocessor);
    field("total_memory", gpu.total_memory);
    field("context", gpu.context);
    field("context_margin", gpu.context_margin);
    field("half_tflops", gpu.half_tflops);
    field("memory_gb_per_second", gpu.memory_gb_per_second);
    field("to_device_gb_per_second", gpu.to_device_gb_per_second);
    field("to_host_gb_per_second", gpu.to_host_gb_per_second);
    field("both_ways_gb_per_second", gpu.both_ways_gb_per_second);
    field("host_giga_updates_per_second", gpu.host_giga_updates_per_second);
    field("measured", gpu.measured);
    field("host_microseconds_per_op", gpu.host_microseconds_per_op);
  }
};

inline GpuProfile to_profile(const py::object& source) {
  return from_attributes<GpuProfile>(source);
}

}  // namespace memplan::bindings
