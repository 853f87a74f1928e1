// An ordered set that is kept in short arrays. For a few hundred entries, which is what most free
// lists have, it is several times as fast as std::set.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

namespace memplan {

// Any change invalidates every Position.
template <class T>
class SortedSet {
 public:
  struct Position {
    std::size_t run = 0;
    std::size_t index = 0;
  };

  // Null past the end.
  [[nodiscard]] const T* at(Position position) const {
    const std::vector<T>& run = runs_[position.run];
    return position.index < run.size() ? &run[position.index] : nullptr;
  }

  [[nodiscard]] Position next(Position position) const {
    const bool crosses =
        position.index + 1 == runs_[position.run].size() && position.run + 1 < runs_.size();
    return crosses ? Position{position.run + 1, 0} : Position{position.run, position.index + 1};
  }

  // Null at the start.
  [[nodiscard]] const T* before(Position position) const {
    if (position.index > 0) return &runs_[position.run][position.index - 1];
    return position.run > 0 ? &runs_[position.run - 1].back() : nullptr;
  }

  [[nodiscard]] Position lower_bound(const T& value) const {
    const auto run = std::partition_point(runs_.begin(), runs_.end() - 1,
                                          [&](const auto& each) { return each.back() < value; });
    return {
        static_cast<std::size_t>(run - runs_.begin()),
        static_cast<std::size_t>(std::lower_bound(run->begin(), run->end(), value) - run->begin())};
  }

  void insert(const T& value) {
    const Position position = lower_bound(value);
    std::vector<T>& run = runs_[position.run];
    run.insert(advanced(run, position.index), value);
    if (run.size() < kLongestRun) return;
    std::vector<T> upper(advanced(run, kLongestRun / 2), run.end());
    run.resize(kLongestRun / 2);
    runs_.insert(advanced(runs_, position.run + 1), std::move(upper));
  }

  void erase(Position position) {
    std::vector<T>& run = runs_[position.run];
    run.erase(advanced(run, position.index));
    if (run.empty() && runs_.size() > 1) runs_.erase(advanced(runs_, position.run));
  }

  // The value must be there.
  void erase(const T& value) { erase(lower_bound(value)); }

  [[nodiscard]] bool empty() const { return runs_.front().empty(); }

  [[nodiscard]] std::vector<T> items() const {
    std::vector<T> all;
    for (const std::vector<T>& run : runs_) all.insert(all.end(), run.begin(), run.end());
    return all;
  }

 private:
  static constexpr std::size_t kLongestRun = 64;

  static auto advanced(auto& items, std::size_t count) {
    return items.begin() + static_cast<std::ptrdiff_t>(count);
  }

  std::vector<std::vector<T>> runs_{1};  // none is empty, unless it is the only one
};

}  // namespace memplan
