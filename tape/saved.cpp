#include "tape/saved.h"

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "core/errors.h"
#include "tape/fallback.h"

namespace memplan::tape {
namespace {

struct BindingIndex {
  std::mutex mutex;
  std::unordered_map<const c10::TensorImpl*, std::weak_ptr<Binding>> by_tensor;
};

// The roles do not share bindings, because only an input's may come to hold its tensor. A node that
// held its own result would be a reference cycle.
BindingIndex& binding_index(Role role) {
  static auto* const inputs = new BindingIndex;
  static auto* const others = new BindingIndex;
  return role == Role::kInput ? *inputs : *others;
}

}  // namespace

class Binding {
 public:
  // Either reference keeps another tensor from getting the same address. torch cannot swap a tensor
  // that has a weak one, and that is how a plan moves a weight.
  Binding(const at::Tensor& tensor, Role its_role, bool may_hold)
      : role(its_role), id_(tensor.unsafeGetTensorImpl()) {
    if (may_hold) {
      held = tensor;
    } else {
      guard_.emplace(tensor.getIntrusivePtr());
    }
  }
  Binding(const Binding&) = delete;
  Binding& operator=(const Binding&) = delete;

  ~Binding() {
    BindingIndex& index = binding_index(role);
    const std::scoped_lock lock(index.mutex);
    const auto found = index.by_tensor.find(id_);
    if (found != index.by_tensor.end() && found->second.expired()) index.by_tensor.erase(found);
  }

  Role role;
  at::Tensor held;
  bool is_rebound = false;
  std::atomic<bool> is_in_later_graph = false;  // it was unpacked under create_graph

 private:
  const c10::TensorImpl* id_;
  std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> guard_;
  KeyUser key_user_;
};

void announce_rebinding(const at::Tensor& tensor, const at::Tensor& other) {
  if (tensor.is_same(other)) return;
  // The tensor keeps its version counter, so later writes to it would look like writes to the old
  // storage. What depends on that storage lets go of the counter as it does before a write.
  if (id_of(tensor) != id_of(other)) announce_write(tensor, "an assignment to .data");
  for (const Role role : {Role::kInput, Role::kUnknown}) {
    BindingIndex& index = binding_index(role);
    std::unique_lock lock(index.mutex);
    const auto found = index.by_tensor.find(tensor.unsafeGetTensorImpl());
    if (found == index.by_tensor.end()) continue;
    const std::shared_ptr<Binding> binding = found->second.lock();
    // A custom Function that saves the tensor from now on has no reason to refuse.
    if (role == Role::kUnknown) index.by_tensor.erase(found);
    lock.unlock();
    if (!binding) continue;
    binding->is_rebound = true;
    if (role == Role::kInput) binding->held = tensor;
    // A graph that a backward pass built has an alias where it would have had the tensor itself. A
    // new version makes it fail rather than use the old values.
    if (binding->is_in_later_graph.exchange(false)) tensor.unsafeGetTensorImpl()->bump_version();
  }
}

void Saved::bind(const at::Tensor& tensor, Role role, bool may_hold) {
  if (role == Role::kResult) return;
  version_.emplace(tensor);
  BindingIndex& index = binding_index(role);
  const std::scoped_lock lock(index.mutex);
  std::weak_ptr<Binding>& entry = index.by_tensor[tensor.unsafeGetTensorImpl()];
  binding_ = entry.lock();
  if (!binding_) entry = binding_ = std::make_shared<Binding>(tensor, role, may_hold);
}

at::Tensor Saved::unpack() const {
  if (binding_ && c10::GradMode::is_enabled()) binding_->is_in_later_graph = true;
  if (!binding_ || !binding_->is_rebound) return source_();
  if (binding_->role == Role::kUnknown) {
    throw Unsupported(
        "a custom Function saved a tensor whose .data was assigned before the backward pass, which "
        "a plan cannot follow: assign a new tensor to the variable, or use .data.copy_()");
  }
  version_->check();
  return Kept(binding_->held).get();
}

std::shared_ptr<SavedStorage> SavedStorage::of(const at::Tensor& tensor) {
  auto saved = std::make_shared<SavedStorage>(tensor);
  saved->stamps_.emplace_back(tensor.storage(), saved);
  return saved;
}

c10::Storage SavedStorage::choose(const c10::Storage& copy) {
  const c10::Stream stream = current_stream(copy.device());
  if (auto original = original_.lock(); original && ready_on_.value_or(stream) == stream)
    return {std::move(original)};
  original_ = copy.getWeakStorageImpl();
  ready_on_ = stream;
  stamps_.emplace_back(copy, weak_from_this());
  return copy;
}

void SavedStorage::before_write(const c10::Storage& storage, std::string_view /*writer*/) {
  if (!written_) written_ = storage;
}

}  // namespace memplan::tape
