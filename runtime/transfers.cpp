#include "runtime/transfers.h"

#include "core/errors.h"

namespace memplan::runtime {

Event start_transfer(Direction direction, std::byte* on_device, Memory& on_host, Bytes bytes,
                     const Stream& stream, std::span<const StreamHandle> after) {
  if (bytes < 0 || bytes > on_host.bytes() || on_host.kind() == MemoryKind::kGpu) {
    throw BadInput("a transfer needs host memory that holds all of it");
  }
  Device& device = stream.device();
  for (StreamHandle earlier : after) stream.wait(Stream::view(device, earlier).mark());
  const bool is_inward = direction == Direction::kToDevice;
  // CUDA may read pageable memory before the stream gets there.
  if (is_inward && on_host.kind() == MemoryKind::kCpu) on_host.uses().synchronize();
  on_host.uses().precede(stream);
  std::byte* host = on_host.lock();
  if (bytes > 0) {
    device.copy(is_inward ? on_device : host, is_inward ? host : on_device, bytes, stream.handle());
  }
  on_host.unlock();
  Event done = stream.mark();
  on_host.uses().add(stream, done);
  return done;
}

}  // namespace memplan::runtime
