// The release of torch whose behaviour is predicted.
#pragma once

#include <compare>

namespace memplan {

struct TorchVersion {
  int major = 2;
  int minor = 11;

  auto operator<=>(const TorchVersion&) const = default;
};

}  // namespace memplan
