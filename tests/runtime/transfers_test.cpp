#include "runtime/transfers.h"

#include "runtime/host_pages.h"
#include "tests/runtime/on_device.h"

namespace memplan::runtime {
namespace {

using std::chrono_literals::operator""ms;

class Transfers : public OnDevice {};

TEST_P(Transfers, ARoundTripWaitsForTheWriterAndForItsOwnFirstHalf) {
  const Stream writer(device());
  const Stream outward(device());
  const Stream inward(device());
  const BufferManager buffers(writer);
  for (const MemoryKind kind : {MemoryKind::kPinned, MemoryKind::kCpu}) {
    for (const Bytes bytes : {kKiB, kLargeHostBlock + 1}) {
      const Array host = buffers.allocate(kind, {bytes}, kBytes);
      const Array source = buffers.allocate(MemoryKind::kGpu, {bytes}, kBytes);
      const Array target = buffers.allocate(MemoryKind::kGpu, {bytes}, kBytes);
      device().delay(writer.handle(), 10ms);
      write(source, 3, writer);
      const std::array after{writer.handle()};
      start_transfer(Direction::kToHost, source.data(), *host.memory(), bytes, outward, after);
      start_transfer(Direction::kToDevice, target.data(), *host.memory(), bytes, inward, {})
          .synchronize();
      EXPECT_TRUE(holds(target, 3, inward));
      EXPECT_THROW(
          start_transfer(Direction::kToHost, source.data(), *host.memory(), bytes + 1, outward, {}),
          BadInput);
    }
  }
}

MEMPLAN_ON_BOTH_DEVICES(Transfers);

}  // namespace
}  // namespace memplan::runtime
