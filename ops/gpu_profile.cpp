#include "ops/gpu_profile.h"

#include <cctype>
#include <vector>

#include "core/errors.h"

namespace memplan {
namespace {

// `gibibytes` is what CUDA can use, which is less than the size on the box. The context grows with
// the number of resident threads, each of which has a stack, so it is scaled from the H100's.
GpuProfile published(std::string name, std::string device_name, int capability, int multiprocessors,
                     int threads, double gibibytes, double tflops, double memory_rate,
                     double pcie_rate) {
  return {.name = std::move(name),
          .device_name = std::move(device_name),
          .major = capability / 10,
          .minor = capability % 10,
          .multiprocessors = multiprocessors,
          .threads_per_multiprocessor = threads,
          .total_memory = static_cast<Bytes>(gibibytes * kGiB) / kMiB * kMiB,
          .context = (280 + 487 * multiprocessors * threads / (132 * 2048)) * kMiB,
          .context_margin = 384 * kMiB,
          .half_tflops = tflops,
          .memory_gb_per_second = memory_rate,
          .to_device_gb_per_second = pcie_rate,
          .to_host_gb_per_second = pcie_rate,
          .both_ways_gb_per_second = 1.3 * pcie_rate,
          .host_giga_updates_per_second = 2};
}

std::string simplified(std::string_view name) {
  std::string letters;
  for (const char c : name) {
    const auto byte = static_cast<unsigned char>(c);
    if (std::isalnum(byte) != 0) letters += static_cast<char>(std::tolower(byte));
  }
  for (const std::string_view brand : {"nvidia", "geforce", "tesla", "rtx"}) {
    if (letters.starts_with(brand)) letters.erase(0, brand.size());
  }
  return letters;
}

}  // namespace

std::span<const GpuProfile> known_gpus() {
  // The last two rates depend on the host. They were measured beside the H100, on 16 cores.
  static const std::vector<GpuProfile> gpus{
      {"h100-80gb", "NVIDIA H100 80GB HBM3", 9, 0, 132, 2048, 85'017'493'504, 767 * kMiB,
       128 * kMiB, 786, 2997, 43, 48, 55, 5.3, true},
      {"h200-141gb", "NVIDIA H200", 9, 0, 132, 2048, 150'109'880'320, 767 * kMiB, 128 * kMiB, 805,
       4182, 55, 55, 55, 5.3, true},
      published("b200-180gb", "NVIDIA B200", 100, 148, 2048, 178.35, 2250, 7700, 64),
      published("a100-40gb", "NVIDIA A100-SXM4-40GB", 80, 108, 2048, 39.38, 312, 1555, 32),
      published("a100-80gb", "NVIDIA A100-SXM4-80GB", 80, 108, 2048, 79.14, 312, 2039, 32),
      published("l4-24gb", "NVIDIA L4", 89, 58, 1536, 21.95, 121, 300, 32),
      published("l40s-48gb", "NVIDIA L40S", 89, 142, 1536, 44.39, 362, 864, 32),
      published("a10g-24gb", "NVIDIA A10G", 86, 80, 1536, 21.98, 70, 600, 32),
      published("t4-16gb", "Tesla T4", 75, 40, 1024, 14.56, 65, 320, 16),
      published("rtx3090-24gb", "NVIDIA GeForce RTX 3090", 86, 82, 1536, 23.56, 71, 936, 32),
      published("rtx4090-24gb", "NVIDIA GeForce RTX 4090", 89, 128, 1536, 23.52, 165, 1008, 32),
      published("rtx5090-32gb", "NVIDIA GeForce RTX 5090", 120, 170, 1536, 31.36, 209, 1792, 64),
  };
  return gpus;
}

const GpuProfile& find_gpu(std::string_view name, std::span<const GpuProfile> among) {
  const std::string wanted = simplified(name);
  std::vector<const GpuProfile*> matches;
  std::string all;
  std::string matching;
  for (const GpuProfile& gpu : among) {
    all += (all.empty() ? "" : ", ") + gpu.name;
    const std::string family = gpu.name.substr(0, gpu.name.find('-'));
    if (wanted == simplified(gpu.name) || wanted == simplified(gpu.device_name) ||
        wanted == simplified(family)) {
      matches.push_back(&gpu);
      matching += (matching.empty() ? "" : " or ") + gpu.name;
    }
  }
  if (matches.size() == 1) return *matches.front();
  const std::string quoted = "'" + std::string(name) + "'";
  throw BadInput(matches.empty() ? "unknown GPU " + quoted + ": choose one of " + all
                                 : "GPU " + quoted + " is ambiguous: choose " + matching);
}

}  // namespace memplan
