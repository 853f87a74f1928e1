#pragma once

#include <variant>

#include "tape/tape.h"

// A tensor's contents between the forward and the backward pass: made again.
namespace memplan::tape {

// A tensor, as a value and a geometry.
struct View {
  std::shared_ptr<Value> value;
  Geometry geometry;

  // Runs whichever recipes that takes.
  [[nodiscard]] at::Tensor get() const;
};

using StandIn = std::variant<View, Kept>;

// One op, ready to run again. Once it has, its results let go of it, and so of its inputs.
class Recipe {
 public:
  // Before the call runs, with a stand-in for each of its inputs.
  Recipe(const Call& call, std::vector<StandIn> inputs, c10::Device device);
  Recipe(const Recipe&) = delete;
  Recipe& operator=(const Recipe&) = delete;
  ~Recipe();

  void yields(const Output& output);
  // The inputs that have to be made again first.
  void add_missing(std::vector<std::shared_ptr<Value>>& pending) const;
  void run();

 private:
  struct Result {
    std::size_t index;
    Geometry geometry;
    std::weak_ptr<Value> value;
  };

  [[nodiscard]] at::Tensor target() const;
  [[nodiscard]] c10::Stack filled_arguments() const;

  c10::OperatorHandle op_;
  c10::Device device_;
  bool overwrites_;
  c10::Stack arguments_;  // with a placeholder for each input
  std::vector<StandIn> inputs_;
  std::vector<Result> results_;
  at::Tensor random_state_;
  // What its kernel calls is subject to autocast, unless autocast has cast its own operands.
  std::optional<c10::ScalarType> autocast_;
};

}  // namespace memplan::tape
