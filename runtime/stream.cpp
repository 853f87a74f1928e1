#include "runtime/stream.h"

#include <map>
#include <mutex>

namespace memplan::runtime {
namespace {

// The events of marks that are no longer held. Recording one again is cheaper than making another,
// and does not change what a stream already waits for.
class SpareEvents {
 public:
  EventHandle take(Device& device) {
    const std::scoped_lock lock(mutex_);
    std::vector<EventHandle>& spare = spare_[&device];
    if (spare.empty()) return device.create_event();
    EventHandle event = spare.back();
    spare.pop_back();
    return event;
  }

  void give_back(Device& device, EventHandle event) {
    const std::scoped_lock lock(mutex_);
    spare_[&device].push_back(event);
  }

 private:
  std::mutex mutex_;
  std::map<Device*, std::vector<EventHandle>> spare_;
};

SpareEvents& spare_events() {
  static auto* const events = new SpareEvents;
  return *events;
}

}  // namespace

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
  Event event(*device_, {spare_events().take(*device_), [device = device_](EventHandle spent) {
                           spare_events().give_back(*device, spent);
                         }});
  event.record(*this);
  return event;
}

}  // namespace memplan::runtime
