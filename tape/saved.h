// What autograd holds in a saved tensor's place. Wherever its contents were in the meantime, it
// must unpack as it would without a plan: with the writes that were made to its storage, with the
// tensor that was assigned to its `.data`, and with an error if its version has changed.
#pragma once

#include "tape/held.h"

namespace memplan::tape {

// Notices `tensor.data = other`, which gives one tensor object another storage.
class Binding;
// For the fallback, just before such an assignment.
void announce_rebinding(const at::Tensor& tensor, const at::Tensor& other);

// Autograd keeps the tensor object itself for an op's inputs and for leaves, so an assignment to
// `.data` reaches the backward pass. For the op's other results it keeps an alias, which it does
// not reach.
enum class Role : std::uint8_t { kInput, kResult, kUnknown };

class Saved {
 public:
  using Source = std::function<at::Tensor()>;

  // Implicit, so that a tape can return its source as a Saved.
  template <std::invocable Function>
  Saved(Function source) : source_(std::move(source)) {}

  // Follows assignments to the tensor's `.data`, without keeping it alive unless `may_hold`.
  void bind(const at::Tensor& tensor, Role role, bool may_hold);
  [[nodiscard]] at::Tensor unpack() const;

 private:
  Source source_;
  std::shared_ptr<Binding> binding_;
  std::optional<Version> version_;
};

// Stands for one storage among the saved tensors that the plan may offload or recompute. Without a
// plan they would all share that storage with the script, and see each write to it.
class SavedStorage final : public Dependent, public std::enable_shared_from_this<SavedStorage> {
 public:
  static std::shared_ptr<SavedStorage> of(const at::Tensor& tensor);
  explicit SavedStorage(const at::Tensor& tensor) : original_(guard_of(tensor)) {}

  // After a write, the storage that has it, which is then kept. Otherwise empty.
  [[nodiscard]] const c10::Storage& written() const { return written_; }
  // What to give autograd, once the plan has brought back `copy`. That is the original while it
  // lives, or else the copy that took its place, so that all users see each other's writes.
  c10::Storage choose(const c10::Storage& copy);

 private:
  void before_write(const c10::Storage& storage, std::string_view writer) override;

  StorageGuard original_;
  std::optional<c10::Stream> ready_on_;  // once a copy has taken the original's place
  c10::Storage written_;
  std::vector<Stamp> stamps_;  // of the original, and of copies: a custom backward may write
};

}  // namespace memplan::tape
