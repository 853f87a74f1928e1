// How the host and the GPU keep pace. The host launches kernels one after another, and the GPU runs
// each once it is launched and the one before has ended.
#pragma once

#include <algorithm>
#include <cmath>

namespace memplan::planner {

// When the host and the GPU are each done with the work so far, in seconds.
struct Clocks {
  double host = 0;
  double device = 0;

  void launch(double host_seconds, double device_seconds) {
    host += host_seconds;
    device = std::max(device, host) + device_seconds;
  }
  void synchronize() { host = device = std::max(host, device); }
};

// Any number of launches and waits, summed up so that it takes constant time to go through them.
class Stretch {
 public:
  void launch(double host_seconds, double device_seconds) {
    host_seconds_ += host_seconds;
    from_host_.launch(host_seconds, device_seconds);
    from_device_.launch(host_seconds, device_seconds);
  }
  void synchronize() {
    from_host_.synchronize();
    from_device_.synchronize();
  }

  [[nodiscard]] Clocks after(Clocks start) const {
    return {std::max(start.host + from_host_.host, start.device + from_device_.host),
            std::max(start.host + from_host_.device, start.device + from_device_.device)};
  }
  // The host's own work, without its waits.
  [[nodiscard]] double host_seconds() const { return host_seconds_; }

 private:
  double host_seconds_ = 0;
  // Its end if only the host's start held it up, and if only the GPU's did.
  Clocks from_host_{0, -HUGE_VAL};
  Clocks from_device_{-HUGE_VAL, 0};
};

}  // namespace memplan::planner
