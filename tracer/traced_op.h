// The virtual device's generic kernel.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "ops/footprint_model.h"
#include "tracer/op_traits.h"

namespace memplan::tracer {

// Stands in for one op's CUDA kernel: it allocates and frees what the kernel would.
class TracedOp {
 public:
  explicit TracedOp(const c10::OperatorHandle& op) : handle_(op) {}

  // Runs the whole kernel: it allocates the footprint, and then gives the results their values.
  void operator()(c10::Stack& stack);

  // Allocates the footprint and returns the results, whose values are left to the caller.
  // The footprint is worked out once for each signature.
  c10::Stack allocate(Arguments arguments);
  // The same for results whose shapes depend on values.
  c10::Stack allocate(Arguments arguments, const Value::List& results);

  // Made on first use, since most ops are never called.
  const OpTraits& traits();

 private:
  struct Memo;

  std::shared_ptr<Memo> memo_for(Arguments arguments);
  c10::Stack run(Memo& memo, Arguments arguments);

  c10::OperatorHandle handle_;
  std::once_flag traits_made_;
  std::unique_ptr<OpTraits> traits_;
  std::mutex mutex_;
  std::uint32_t session_ = 0;
  std::unordered_map<std::string, std::shared_ptr<Memo>> memos_;
};

}  // namespace memplan::tracer
