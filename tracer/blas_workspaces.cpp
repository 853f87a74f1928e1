#include "tracer/blas_workspaces.h"

#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "tracer/device_memory.h"
#include "tracer/session.h"

namespace memplan::tracer {
namespace {

struct Pool {
  std::mutex mutex;
  int handles_made = 0;
  std::vector<int> spare_handles;
  std::map<std::tuple<int, StreamId, bool>, c10::DataPtr> workspaces;
};

Pool& pool() {
  static auto* const instance = new Pool;
  return *instance;
}

// A thread keeps one cuBLAS handle, and passes it on, with its workspaces, when it exits.
struct ThreadHandle {
  ThreadHandle() {
    const std::scoped_lock lock(pool().mutex);
    if (pool().spare_handles.empty()) pool().spare_handles.push_back(pool().handles_made++);
    id = pool().spare_handles.back();
    pool().spare_handles.pop_back();
  }
  ThreadHandle(const ThreadHandle&) = delete;
  ThreadHandle& operator=(const ThreadHandle&) = delete;
  ~ThreadHandle() {
    const std::scoped_lock lock(pool().mutex);
    pool().spare_handles.push_back(id);
  }

  int id;
};

}  // namespace

c10::DataPtr use_blas_workspace(bool lt) {
  const BlasWorkspaces& sizes = session().target.workspaces;
  const Bytes bytes = lt ? sizes.lt : sizes.blas;
  const Allocation allocation{
      .bytes = bytes, .upper_bytes = bytes, .category = Category::kWorkspace};
  if (!sizes.persistent) return allocate_device(allocation);

  thread_local const ThreadHandle handle;
  const std::scoped_lock lock(pool().mutex);
  const auto [entry, added] = pool().workspaces.try_emplace({handle.id, current_stream(), lt});
  if (added) entry->second = allocate_device(allocation);
  return {};
}

void clear_blas_workspaces() {
  const std::scoped_lock lock(pool().mutex);
  pool().workspaces.clear();
}

}  // namespace memplan::tracer
