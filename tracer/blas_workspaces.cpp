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
  std::uint32_t sized_in_session = 0;
  BlasWorkspaces sizes;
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

// Read at the first call, as PyTorch does, since scripts set CUBLAS_WORKSPACE_CONFIG themselves.
BlasWorkspaces workspace_sizes() {
  const std::scoped_lock lock(pool().mutex);
  if (pool().sized_in_session != session().number) {
    pool().sizes =
        make_target(session().target.gpu, torch_version(), process_environment).workspaces;
    pool().sized_in_session = session().number;
  }
  return pool().sizes;
}

}  // namespace

c10::DataPtr use_blas_workspace(bool lt) {
  const BlasWorkspaces sizes = workspace_sizes();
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
