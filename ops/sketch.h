// The Sketch, on which a rule acts out the allocations of a kernel's host code.
#pragma once

#include <functional>
#include <optional>
#include <utility>

#include "ops/footprint.h"
#include "ops/target.h"

namespace memplan {

// The results of a call as PyTorch's shape functions give them, with no blocks.
using InferResults = std::function<Value::List()>;

class Sketch;

// A temporary of a kernel. It is freed when it goes out of scope, as the real one is.
class Buffer {
 public:
  Buffer() = default;
  Buffer(Buffer&& other) noexcept
      : sketch_(other.sketch_), block_(std::exchange(other.block_, -1)) {}
  Buffer& operator=(Buffer&& other) noexcept;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { reset(); }

  void reset() noexcept;

 private:
  friend class Sketch;
  Buffer(Sketch* sketch, int block) : sketch_(sketch), block_(block) {}

  Sketch* sketch_ = nullptr;
  int block_ = -1;
};

// It writes the allocations down as a Footprint. If a rule declares no result, the inferred results
// are allocated after everything else.
class Sketch {
 public:
  Sketch(const OpCall& call, const Target& target, InferResults infer, bool first_call = false)
      : call_(call), target_(target), infer_(std::move(infer)), first_call_(first_call) {}

  [[nodiscard]] const OpCall& call() const { return call_; }
  [[nodiscard]] const MathFlags& flags() const { return call_.flags; }
  [[nodiscard]] const Target& target() const { return target_; }
  [[nodiscard]] const Value& argument(std::size_t index) const { return call_.arguments.at(index); }
  [[nodiscard]] const TensorSpec& tensor(std::size_t index) const {
    return argument(index).tensor();
  }
  // Whether no call with this signature came before. Only cudnn.benchmark makes that matter.
  [[nodiscard]] bool is_first_call() const { return first_call_; }
  const Value::List& inferred();
  const TensorSpec& inferred(std::size_t index) { return inferred().at(index).tensor(); }

  [[nodiscard]] Buffer temporary(Bytes bytes, bool optional = false);
  // A dense copy; nothing for an undefined tensor.
  [[nodiscard]] Buffer copy(const TensorSpec& tensor) { return temporary(tensor.bytes()); }
  [[nodiscard]] Buffer copy_if(bool needed, const TensorSpec& tensor) {
    return needed ? copy(tensor) : Buffer();
  }
  // A copy, unless the tensor already has that memory format.
  [[nodiscard]] Buffer contiguous(const TensorSpec& tensor, bool channels_last = false);
  // A temporary whose size is not known exactly. It makes the footprint an estimate.
  [[nodiscard]] Buffer estimate(Bytes bytes, Bytes upper_bytes, bool optional = false);
  // Allocated and freed at once.
  void scratch(Bytes bytes) { temporary(bytes).reset(); }
  void step(StepKind kind) { footprint_.steps.push_back({.kind = kind}); }

  // Allocates a result, and returns it with its block.
  TensorSpec output(std::size_t index, TensorSpec tensor);
  void output(std::size_t index) { output(index, inferred(index)); }
  // Allocates every inferred result, in order.
  void outputs();
  // Turns a temporary into a result.
  void output(std::size_t index, TensorSpec tensor, Buffer buffer);
  // Allocates a result if the op's output mask asks for it.
  void output_if(bool wanted, std::size_t index, TensorSpec tensor) {
    output(index, wanted ? std::move(tensor) : TensorSpec{});
  }
  // A result that takes no new memory.
  void result(std::size_t index, Value value);
  // For an op that returns nothing.
  void no_results() { declared_ = true; }

  [[nodiscard]] bool is_estimate() const { return is_estimate_; }
  Footprint finish();

 private:
  friend class Buffer;
  void place(TensorSpec& tensor);

  const OpCall& call_;
  const Target& target_;
  InferResults infer_;
  bool first_call_;
  std::optional<Value::List> inferred_;
  Footprint footprint_;
  int blocks_ = 0;
  bool declared_ = false;
  bool is_estimate_ = false;
};

}  // namespace memplan
