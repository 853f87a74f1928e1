#include "runtime/buffer_manager.h"

#include "runtime/pinned_pool.h"

namespace memplan::runtime {

BufferManager::~BufferManager() {
  if (trim_on_destruction_) without_throwing([this] { trim_pool_to(0); });
}

Array BufferManager::allocate(MemoryKind kind, Shape shape, ElementType type) const {
  return {stream_.device(), std::move(shape), type, [kind, stream = stream_](Bytes bytes) {
            if (kind == MemoryKind::kGpu) return allocate_from_pool(stream, bytes);
            if (kind == MemoryKind::kPinned) return allocate_pinned(stream.device(), bytes);
            if (kind == MemoryKind::kCpu) return allocate_cpu(bytes);
            return shared_pinned_pool(stream.device())->allocate(bytes);
          }};
}

Array BufferManager::copy_from(const Array& source, MemoryKind kind) const {
  Array target = allocate(kind, source.shape(), source.type());
  copy(source, target);
  return target;
}

void BufferManager::trim_pool_to(Bytes keep) const {
  check_size(keep);
  stream_.synchronize();
  stream_.device().pool_trim(keep);
}

}  // namespace memplan::runtime
