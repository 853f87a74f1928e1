// A table of records that are named by small numbers. The number of a removed record is reused.
#pragma once

#include <cstdint>
#include <vector>

namespace memplan {

template <class T>
class Slots {
 public:
  std::uint32_t add(const T& record) {
    if (spare_.empty()) {
      records_.push_back(record);
      return static_cast<std::uint32_t>(records_.size() - 1);
    }
    const std::uint32_t slot = spare_.back();
    spare_.pop_back();
    records_[slot] = record;
    return slot;
  }

  void remove(std::uint32_t slot) { spare_.push_back(slot); }

  T& operator[](std::uint32_t slot) { return records_[slot]; }
  const T& operator[](std::uint32_t slot) const { return records_[slot]; }
  // Removed records count too.
  [[nodiscard]] std::uint32_t size() const { return static_cast<std::uint32_t>(records_.size()); }

 private:
  std::vector<T> records_;
  std::vector<std::uint32_t> spare_;
};

}  // namespace memplan
