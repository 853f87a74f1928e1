// GPU profiles: each card's memory and rates, and the list of the cards that memplan knows.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "core/bytes.h"

namespace memplan {

struct GpuProfile {
  std::string name;         // as --gpu takes it
  std::string device_name;  // as CUDA reports it
  int major = 0;            // compute capability
  int minor = 0;
  int multiprocessors = 0;
  int threads_per_multiprocessor = 0;
  Bytes total_memory = 0;
  Bytes context = 0;         // outside the allocator, once a training step has loaded its kernels
  Bytes context_margin = 0;  // how far `total_memory - context` may be off
  double half_tflops = 0;    // dense 16-bit GEMM
  double memory_gb_per_second = 0;
  double to_device_gb_per_second = 0;  // from pinned memory
  double to_host_gb_per_second = 0;
  double both_ways_gb_per_second = 0;  // in all, with a copy each way at once
  // Billions of parameters that fused AdamW updates on the CPU in a second.
  double host_giga_updates_per_second = 0;
  bool measured = false;  // otherwise from published specifications
  // The host's time to launch an op from Python. Xeon cloud hosts took 15 to 30.
  double host_microseconds_per_op = 22;

  [[nodiscard]] int capability() const { return major * 10 + minor; }
};

std::span<const GpuProfile> known_gpus();

// Takes a GPU profile's name or CUDA's name for the card, in any case and punctuation. Throws
// BadInput, which lists the choices, if none or several match.
const GpuProfile& find_gpu(std::string_view name, std::span<const GpuProfile> among = known_gpus());

}  // namespace memplan
