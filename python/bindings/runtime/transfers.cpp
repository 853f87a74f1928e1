// The calls behind a plan's copies and slots. They are no part of memplan.runtime, and take
// addresses and streams as plain numbers.
#include "runtime/transfers.h"

#include <bit>

#include "python/bindings/runtime/objects.h"

namespace memplan::bindings {
namespace {

using Handles = std::vector<std::uintptr_t>;

template <rt::Direction kDirection>
PyEvent start(const PyStream& stream, std::uintptr_t address, Bytes bytes, const DeviceView& host,
              const Handles& after) {
  std::vector<rt::StreamHandle> streams;
  for (const std::uintptr_t handle : after) streams.push_back(std::bit_cast<void*>(handle));
  const std::shared_ptr<rt::Memory> memory = host.array.memory();
  const py::gil_scoped_release release;
  return {rt::start_transfer(kDirection, std::bit_cast<std::byte*>(address), *memory, bytes,
                             stream.get(), streams)};
}

}  // namespace

void bind_transfers(py::module_& module) {
  module.def("start_send", start<rt::Direction::kToHost>);
  module.def("start_fetch", start<rt::Direction::kToDevice>);
  module.def("make_wait", [](const Handles& streams, const PyEvent& event) {
    for (const std::uintptr_t handle : streams) {
      rt::Stream::view(event.get().device(), std::bit_cast<void*>(handle)).wait(event.get());
    }
  });
}

}  // namespace memplan::bindings
