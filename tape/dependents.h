// Tells whatever depends on a storage's contents that they are about to be overwritten. This goes
// by the storage, because version counters miss writes: `.data` has a counter of its own, and some
// kernels bump none.
#pragma once

#include <memory>
#include <string_view>

#include "tape/dispatch.h"
#include "tape/storage.h"

namespace memplan::tape {

class Dependent {
 public:
  virtual ~Dependent() = default;
  // Called once, on the writing thread. `writer` names the op.
  virtual void before_write(const c10::Storage& storage, std::string_view writer) = 0;
};

class Dependents;

// Notices the next write to a storage, without keeping its memory. The dispatch key stays on while
// any stamp lives, so writes are also seen after the forward pass.
class Stamp {
 public:
  // The dependent, if there is one, is told of that write, provided that it keeps the stamp.
  explicit Stamp(const c10::Storage& storage, std::weak_ptr<Dependent> dependent = {});
  [[nodiscard]] bool is_current() const;

 private:
  std::shared_ptr<Dependents> dependents_;
  std::uint64_t writes_;
};

void announce_write(const at::Tensor& tensor, std::string_view writer);
// For each tensor that the op is about to change.
void announce_writes(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

}  // namespace memplan::tape
