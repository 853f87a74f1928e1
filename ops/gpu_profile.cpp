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
  // The last two rates depend on the host. They were measured on hosts with 16 cores.
  static const std::vector<GpuProfile> gpus{
      {"h100-80gb", "NVIDIA H100 80GB HBM3", 9, 0, 132, 2048, 85'017'493'504, 767 * kMiB,
       128 * kMiB, 786, 2997, 43, 48, 55, 5.3, true},
      {"h200-141gb", "NVIDIA H200", 9, 0, 132, 2048, 150'109'880'320, 767 * kMiB, 128 * kMiB, 805,
       4182, 55, 55, 84, 5.3, true},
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
      // These sizes are the least that public logs show, with each card's default ECC setting.
      published("a100pcie-80gb", "NVIDIA A100 80GB PCIe", 80, 108, 2048, 79.13, 312, 1935, 32),
      published("a100pcie-40gb", "NVIDIA A100-PCIE-40GB", 80, 108, 2048, 39.38, 312, 1555, 32),
      published("a800-80gb", "NVIDIA A800-SXM4-80GB", 80, 108, 2048, 79.33, 312, 2039, 32),
      published("h100pcie-80gb", "NVIDIA H100 PCIe", 90, 114, 2048, 79.1, 756, 2000, 64),
      published("h100nvl-94gb", "NVIDIA H100 NVL", 90, 132, 2048, 93.01, 835, 3900, 64),
      published("h200nvl-141gb", "NVIDIA H200 NVL", 90, 132, 2048, 139.8, 835, 4800, 64),
      published("h800-80gb", "NVIDIA H800", 90, 132, 2048, 79.09, 989, 3350, 64),
      published("h20-96gb", "NVIDIA H20", 90, 78, 2048, 95.0, 148, 4000, 64),
      published("gh200-96gb", "NVIDIA GH200 480GB", 90, 132, 2048, 94.5, 989, 4000, 450),
      published("gb200-186gb", "NVIDIA GB200", 100, 152, 2048, 184.3, 2500, 8000, 450),
      published("b300-288gb", "NVIDIA B300 SXM6 AC", 103, 148, 2048, 267.68, 2250, 8000, 64),
      published("a10-24gb", "NVIDIA A10", 86, 72, 1536, 21.98, 125, 600, 32),
      published("a30-24gb", "NVIDIA A30", 80, 56, 2048, 23.59, 165, 933, 32),
      published("a40-48gb", "NVIDIA A40", 86, 84, 1536, 44.35, 150, 696, 32),
      published("l40-48gb", "NVIDIA L40", 89, 142, 1536, 44.38, 181, 864, 32),
      published("l20-48gb", "NVIDIA L20", 89, 92, 1536, 44.4, 120, 864, 32),
      published("v100-16gb", "Tesla V100-SXM2-16GB", 70, 80, 2048, 15.75, 125, 900, 16),
      published("v100-32gb", "Tesla V100-SXM2-32GB", 70, 80, 2048, 31.73, 125, 900, 16),
      published("v100pcie-16gb", "Tesla V100-PCIE-16GB", 70, 80, 2048, 15.78, 112, 900, 16),
      published("v100pcie-32gb", "Tesla V100-PCIE-32GB", 70, 80, 2048, 31.73, 112, 900, 16),
      published("rtx2080ti-11gb", "NVIDIA GeForce RTX 2080 Ti", 75, 68, 1024, 10.57, 54, 616, 16),
      published("rtx3060-12gb", "NVIDIA GeForce RTX 3060", 86, 28, 1536, 11.62, 26, 360, 32),
      published("rtx3070-8gb", "NVIDIA GeForce RTX 3070", 86, 46, 1536, 7.57, 41, 448, 32),
      published("rtx3080-10gb", "NVIDIA GeForce RTX 3080", 86, 68, 1536, 9.63, 60, 760, 32),
      published("rtx3080ti-12gb", "NVIDIA GeForce RTX 3080 Ti", 86, 80, 1536, 11.63, 68, 912, 32),
      published("rtx3090ti-24gb", "NVIDIA GeForce RTX 3090 Ti", 86, 84, 1536, 23.54, 80, 1008, 32),
      published("rtx4060-8gb", "NVIDIA GeForce RTX 4060", 89, 24, 1536, 7.62, 30, 272, 16),
      published("rtx4060ti-16gb", "NVIDIA GeForce RTX 4060 Ti", 89, 34, 1536, 15.57, 44, 288, 16),
      published("rtx4070-12gb", "NVIDIA GeForce RTX 4070", 89, 46, 1536, 11.55, 58, 504, 32),
      published("rtx4070super-12gb", "NVIDIA GeForce RTX 4070 SUPER", 89, 56, 1536, 11.58, 71, 504,
                32),
      published("rtx4070ti-12gb", "NVIDIA GeForce RTX 4070 Ti", 89, 60, 1536, 11.59, 80, 504, 32),
      published("rtx4070tisuper-16gb", "NVIDIA GeForce RTX 4070 Ti SUPER", 89, 66, 1536, 15.55, 88,
                672, 32),
      published("rtx4080-16gb", "NVIDIA GeForce RTX 4080", 89, 76, 1536, 15.57, 98, 717, 32),
      published("rtx4080super-16gb", "NVIDIA GeForce RTX 4080 SUPER", 89, 80, 1536, 15.56, 104, 736,
                32),
      published("rtx5060ti-16gb", "NVIDIA GeForce RTX 5060 Ti", 120, 36, 1536, 15.45, 47, 448, 32),
      published("rtx5070-12gb", "NVIDIA GeForce RTX 5070", 120, 48, 1536, 11.49, 62, 672, 64),
      published("rtx5070ti-16gb", "NVIDIA GeForce RTX 5070 Ti", 120, 70, 1536, 15.43, 88, 896, 64),
      published("rtx5080-16gb", "NVIDIA GeForce RTX 5080", 120, 84, 1536, 15.5, 113, 960, 64),
      published("rtxa4000-16gb", "NVIDIA RTX A4000", 86, 48, 1536, 15.59, 77, 448, 32),
      published("rtxa5000-24gb", "NVIDIA RTX A5000", 86, 64, 1536, 23.54, 111, 768, 32),
      published("rtxa6000-48gb", "NVIDIA RTX A6000", 86, 84, 1536, 47.43, 155, 768, 32),
      published("rtx5000ada-32gb", "NVIDIA RTX 5000 Ada Generation", 89, 100, 1536, 31.59, 261, 576,
                32),
      published("rtx6000ada-48gb", "NVIDIA RTX 6000 Ada Generation", 89, 142, 1536, 47.39, 364, 960,
                32),
      published("rtxpro6000-96gb", "NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 120, 188,
                1536, 94.96, 504, 1792, 64),
      published("rtxpro6000server-96gb", "NVIDIA RTX PRO 6000 Blackwell Server Edition", 120, 188,
                1536, 94.97, 480, 1597, 64),
      published("rtx8000-48gb", "Quadro RTX 8000", 75, 72, 1024, 47.46, 130, 672, 16),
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
  throw BadInput(matches.empty()
                     ? "unknown GPU " + quoted +
                           ": give its compute capability and size, as in sm86-12gb, or one of " +
                           all
                     : "GPU " + quoted + " is ambiguous: choose " + matching);
}

}  // namespace memplan
