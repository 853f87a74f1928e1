// The functions through which torch's pluggable allocator reaches an arena on each GPU.
#include <c10/util/Exception.h>

#include <bit>
#include <functional>

#include "core/errors.h"
#include "python/bindings/topics.h"
#include "runtime/stitching_arena.h"

namespace memplan::bindings {
namespace {

using runtime::StitchingArena;
using runtime::StreamHandle;

// Only addresses are set aside for it, so it can be larger than any card.
constexpr Bytes kArenaCapacity = Bytes{1} << 40;

// They are never destroyed, since tensors are freed until the very end of the process.
struct Arenas {
  std::mutex mutex;
  std::map<int, StitchingArena> by_device;
};

Arenas& arenas() {
  static auto* const all = new Arenas;
  return *all;
}

StitchingArena& arena_on(int device) {
  const std::scoped_lock lock(arenas().mutex);
  auto& known = arenas().by_device;
  if (const auto found = known.find(device); found != known.end()) return found->second;
  return known.try_emplace(device, runtime::cuda_device(device), kArenaCapacity).first->second;
}

void* allocate_block(std::size_t bytes, int device, StreamHandle stream) {
  try {
    return arena_on(device).allocate(static_cast<Bytes>(bytes), stream);
  } catch (const OutOfMemory& error) {
    // cuDNN's fallback and scripts' handlers know a shortage by this class and these words.
    C10_THROW_ERROR(OutOfMemoryError, std::string("CUDA out of memory: ") + error.what());
  }
}

void free_block(void* data, std::size_t /*bytes*/, int device, StreamHandle /*stream*/) {
  runtime::without_throwing([&] { arena_on(device).free(static_cast<std::byte*>(data)); });
}

void record_block_on(void* data, StreamHandle stream) {
  const std::scoped_lock lock(arenas().mutex);
  for (auto& [device, arena] : arenas().by_device) {
    arena.record_stream(static_cast<std::byte*>(data), stream);
  }
}

void trim_arenas() {
  const std::scoped_lock lock(arenas().mutex);
  for (auto& [device, arena] : arenas().by_device) arena.trim();
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): torch calls it with these types.
void refuse_pool(int, std::pair<std::uint64_t, std::uint64_t>, std::function<bool(StreamHandle)>) {
  C10_THROW_ERROR(Error,
                  "memplan's arena has no pools, which CUDA graphs and MemPool need: plan again "
                  "with another allocator");
}

}  // namespace

void bind_torch_arena(py::module_& module) {
  module.def("arena_functions", [] {
    const auto address = [](auto* function) { return std::bit_cast<std::uintptr_t>(function); };
    return std::map<std::string, std::uintptr_t>{{"allocate", address(allocate_block)},
                                                 {"free", address(free_block)},
                                                 {"record_stream", address(record_block_on)},
                                                 {"trim", address(trim_arenas)},
                                                 {"begin_pool", address(refuse_pool)}};
  });
  module.def("arena_stats", [](int device) {
    const MemoryStats stats = arena_on(device).stats();
    const auto pair = [](const Gauge& gauge) { return std::pair(gauge.current, gauge.peak); };
    return std::map<std::string, std::pair<Bytes, Bytes>>{
        {"requested_bytes", pair(stats.requested)},
        {"allocated_bytes", pair(stats.allocated)},
        {"active_bytes", pair(stats.active)},
        {"reserved_bytes", pair(stats.reserved)}};
  });
  module.def("reset_arena_peaks", [](int device) { arena_on(device).reset_peaks(); });
  module.def("cap_arena", [](int device, Bytes cap) { arena_on(device).set_cap(cap); });
}

}  // namespace memplan::bindings
