// Streams and events that destroy their handles when they are no longer used.
#pragma once

#include <memory>
#include <vector>

#include "runtime/device.h"

namespace memplan::runtime {

class Stream;

// Copies share one event, which the last of them destroys.
class Event {
 public:
  explicit Event(Device& device);

  void record(const Stream& stream) const;
  // True before the first record.
  [[nodiscard]] bool is_done() const { return device_->is_done(handle()); }
  void synchronize() const { device_->synchronize_event(handle()); }
  [[nodiscard]] Device& device() const { return *device_; }
  [[nodiscard]] EventHandle handle() const { return handle_.get(); }

 private:
  friend class Stream;
  Event(Device& device, std::shared_ptr<void> handle)
      : device_(&device), handle_(std::move(handle)) {}

  Device* device_;
  std::shared_ptr<void> handle_;
};

// Copies share one stream, which the last of them destroys, unless it is a view.
class Stream {
 public:
  explicit Stream(Device& device);
  // A view of a stream that something else owns and keeps alive. Null is the default stream.
  static Stream view(Device& device, StreamHandle handle = nullptr) { return {device, handle}; }

  void synchronize() const { device_->synchronize_stream(handle_); }
  void wait(const Event& event) const { device_->wait(handle_, event.handle()); }
  // An event after the work queued so far.
  [[nodiscard]] Event mark() const;
  [[nodiscard]] Device& device() const { return *device_; }
  [[nodiscard]] StreamHandle handle() const { return handle_; }

  bool operator==(const Stream& other) const {
    return device_ == other.device_ && handle_ == other.handle_;
  }

 private:
  Stream(Device& device, StreamHandle handle) : device_(&device), handle_(handle) {}

  Device* device_;
  StreamHandle handle_;
  std::shared_ptr<void> owner_;
};

}  // namespace memplan::runtime
