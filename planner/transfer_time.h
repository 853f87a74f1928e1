// The time that bytes take to cross a link, such as PCIe, NVLink or the network.
#pragma once

namespace memplan::planner {

// A GPU profile gives its rates in billions a second, and a trace its times in billionths.
inline constexpr double kGiga = 1e9;
inline constexpr double kNano = 1e-9;

// What is sent away and later brought back crosses its link twice.
inline constexpr double kRoundTrip = 2;

// A backward pass is taken to last this many times as long as its forward pass, and so to hide as
// much more copying.
inline constexpr double kBackwardPerForward = 2;

constexpr double transfer_seconds(double bytes, double bytes_per_second) {
  return bytes / bytes_per_second;
}

// The same for a rate in GB/s, as a GPU profile gives it: 86e9 bytes at 43 GB/s take 2 seconds.
constexpr double transfer_seconds_at_gb(double bytes, double gb_per_second) {
  return transfer_seconds(bytes, gb_per_second) * kNano;
}

}  // namespace memplan::planner
