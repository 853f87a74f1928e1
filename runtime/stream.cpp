#include "runtime/stream.h"

namespace memplan::runtime {

Event::Event(Device& device)
    : device_(&device), handle_(device.create_event(), [&device](EventHandle event) {
        without_throwing([&] { device.destroy_event(event); });
      }) {}

void Event::record(const Stream& stream) const { device_->record(handle(), stream.handle()); }

Stream::Stream(Device& device)
    : device_(&device),
      handle_(device.create_stream()),
      owner_(handle_, [&device](StreamHandle stream) {
        without_throwing([&] { device.destroy_stream(stream); });
      }) {}

Event Stream::mark() const {
  Event event(*device_);
  event.record(*this);
  return event;
}

}  // namespace memplan::runtime
