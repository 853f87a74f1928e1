#pragma once

#include "ops/gpu_profile.h"
#include "python/bindings/topics.h"

// In Python, a profile is the dataclass memplan._gpu_profile.GpuProfile.
namespace memplan::bindings {

template <class Profile, class Visit>
void for_each_field(Profile& gpu, const Visit& visit) {
  visit("name", gpu.name);
  visit("device_name", gpu.device_name);
  visit("major", gpu.major);
  visit("minor", gpu.minor);
  visit("multiprocessors", gpu.multiprocessors);
  visit("threads_per_multiprocessor", gpu.threads_per_multiprocessor);
  visit("total_memory", gpu.total_memory);
  visit("context", gpu.context);
  visit("context_margin", gpu.context_margin);
  visit("half_tflops", gpu.half_tflops);
  visit("memory_gb_per_second", gpu.memory_gb_per_second);
  visit("to_device_gb_per_second", gpu.to_device_gb_per_second);
  visit("to_host_gb_per_second", gpu.to_host_gb_per_second);
  visit("both_ways_gb_per_second", gpu.both_ways_gb_per_second);
  visit("host_giga_updates_per_second", gpu.host_giga_updates_per_second);
  visit("measured", gpu.measured);
  visit("host_microseconds_per_op", gpu.host_microseconds_per_op);
}

inline GpuProfile to_profile(const py::object& source) {
  GpuProfile gpu;
  for_each_field(gpu,
                 [&]<class T>(const char* name, T& field) { field = source.attr(name).cast<T>(); });
  return gpu;
}

inline py::dict fields_of(const GpuProfile& gpu) {
  py::dict fields;
  for_each_field(gpu, [&](const char* name, const auto& field) { fields[name] = field; });
  return fields;
}

}  // namespace memplan::bindings
