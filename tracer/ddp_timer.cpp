// DistributedDataParallel times itself with CUDA events, which would reach the real driver.
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "tracer/install.h"

namespace memplan::tracer {
namespace {

class IdleTimer final : public c10d::Timer {
 public:
  std::optional<std::int64_t> measureDifference(Event /*start*/, Event /*end*/) override {
    return std::nullopt;
  }
};

}  // namespace

void install_ddp_timer() {
  c10d::TimerRegistry()->Register(
      c10::kCUDA, [](c10::Device /*device*/) { return std::make_unique<IdleTimer>(); },
      c10::REGISTRY_PREFERRED);
}

}  // namespace memplan::tracer
