// Records a real run, through the events that its allocator gives LibTorch's profiler hook.
#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "core/trace.h"

namespace memplan::tracer {

struct LivePeaks {
  Bytes allocated = 0;
  Bytes reserved = 0;
};

// It records the thread that constructs it, and the autograd threads that work for that one.
// Destroy it on the same thread.
class LiveLog {
 public:
  // Called after an op, with the allocator unlocked: its site, the bytes allocated now, and the
  // peak if the op raised it.
  using Listener = std::function<void(SiteId, Bytes, Bytes)>;

  // `blocks` are the addresses and sizes of what is allocated already.
  LiveLog(c10::Device device, std::span<const std::pair<Address, Bytes>> blocks, Bytes reserved,
          Listener listener, bool hears_every_op);
  LiveLog(const LiveLog&) = delete;
  LiveLog& operator=(const LiveLog&) = delete;
  ~LiveLog();

  void stop();
  void label(Address address, Category category, const std::string& name);
  void end_step();
  // Says that the last failed allocation ended the run. The script caught any earlier ones.
  void note_fatal_failure();
  [[nodiscard]] Bytes allocated() const;
  [[nodiscard]] LivePeaks peaks() const;
  [[nodiscard]] Trace snapshot(std::string gpu) const;

 private:
  class State;
  struct Hooks;

  std::shared_ptr<State> state_;
  std::unique_ptr<Hooks> hooks_;
};

}  // namespace memplan::tracer
