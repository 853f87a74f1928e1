#include "runtime/host_pages.h"

#include <sys/mman.h>

#include <algorithm>
#include <string>
#include <thread>
#include <vector>

#include "core/errors.h"

namespace memplan::runtime {
namespace {

constexpr Bytes kSmallestHostPage = 4 * kKiB;
constexpr Bytes kMostFaultingThreads = 8;

}  // namespace

std::byte* map_host_pages(Bytes bytes) {
  const auto size = static_cast<std::size_t>(bytes);
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    throw OutOfMemory("the host has no room for " + std::to_string(bytes) + " bytes");
  }
  // A kernel without huge pages declines, and the memory works all the same.
  madvise(memory, size, MADV_HUGEPAGE);
  return static_cast<std::byte*>(memory);
}

void unmap_host_pages(std::byte* memory, Bytes bytes) {
  munmap(memory, static_cast<std::size_t>(bytes));
}

void prepare_for_pinning(std::byte* memory, Bytes bytes) {
  madvise(memory, static_cast<std::size_t>(bytes), MADV_DONTFORK);
  const Bytes threads =
      std::clamp<Bytes>(std::thread::hardware_concurrency(), 1, kMostFaultingThreads);
  const Bytes share = round_up(ceil_div(bytes, threads), kLargeHostBlock / 2);
  std::vector<std::jthread> faulting;
  for (Bytes start = 0; start < bytes; start += share) {
    faulting.emplace_back([=] {
      for (Bytes at = start; at < std::min(bytes, start + share); at += kSmallestHostPage) {
        memory[at] = {};
      }
    });
  }
}

}  // namespace memplan::runtime
