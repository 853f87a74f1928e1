// A fixture for the runtime's tests, and helpers that write and check an array's contents.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>

#include "core/errors.h"
#include "runtime/buffer_manager.h"

namespace memplan::runtime {

// Each test runs on the emulated device, and on a GPU where there is one.
class OnDevice : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    try {
      device_ = GetParam() ? &cuda_device() : &emulated_device();
    } catch (const Unsupported& error) {
      ASSERT_EQ(std::getenv("MEMPLAN_REQUIRE_GPU"), nullptr) << error.what();
      GTEST_SKIP() << error.what();
    }
  }

  [[nodiscard]] Device& device() const { return *device_; }

 private:
  Device* device_ = nullptr;
};

#define MEMPLAN_ON_BOTH_DEVICES(suite)                               \
  INSTANTIATE_TEST_SUITE_P(Emulated, suite, testing::Values(false)); \
  INSTANTIATE_TEST_SUITE_P(Cuda, suite, testing::Values(true))

inline constexpr ElementType kBytes{DType::kU8};

// A byte of the contents that `stamp` stands for. It differs along a block, so that a shift shows.
inline std::uint8_t pattern(std::uint64_t stamp, std::size_t at) {
  return stamp == 0
             ? 0
             : static_cast<std::uint8_t>(((at + 1) * (2 * stamp + 1) * 0x9e3779b97f4a7c15) >> 56U);
}

inline void fill(std::span<std::uint8_t> bytes, std::uint64_t stamp) {
  for (std::size_t at = 0; at < bytes.size(); ++at) bytes[at] = pattern(stamp, at);
}

inline void write(const Array& array, std::uint64_t stamp, const Stream& stream) {
  const Array source =
      BufferManager(stream).allocate(MemoryKind::kPinnedPool, array.shape(), kBytes);
  fill(source.as<std::uint8_t>(), stamp);
  array.copy_from(source, stream);
}

inline bool holds(const Array& array, std::uint64_t stamp, const Stream& stream) {
  const Array copy = BufferManager(stream).copy_from(array, MemoryKind::kPinnedPool);
  stream.synchronize();
  std::size_t at = 0;
  return std::ranges::all_of(copy.as<std::uint8_t>(),
                             [&](auto byte) { return byte == pattern(stamp, at++); });
}

}  // namespace memplan::runtime
