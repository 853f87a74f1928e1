#include "tape/dependents.h"

#include <atomic>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "ops/probe/torch_values.h"
#include "tape/fallback.h"

namespace memplan::tape {
namespace {

// The mutex also covers each Dependents' list. It is never held around a dependent's code.
struct StorageIndex {
  std::mutex mutex;
  std::unordered_map<StorageId, std::weak_ptr<Dependents>> by_storage;
};

StorageIndex& storage_index() {
  static auto* const instance = new StorageIndex;
  return *instance;
}

}  // namespace

// Of one storage. Its stamps own it.
class Dependents {
 public:
  explicit Dependents(const c10::Storage& storage)
      : id_(storage.unsafeGetStorageImpl()), guard_(storage.getWeakStorageImpl()) {}
  Dependents(const Dependents&) = delete;
  Dependents& operator=(const Dependents&) = delete;

  ~Dependents() {
    StorageIndex& index = storage_index();
    const std::scoped_lock lock(index.mutex);
    // Another thread may have put a successor in its place.
    const auto found = index.by_storage.find(id_);
    if (found != index.by_storage.end() && found->second.expired()) index.by_storage.erase(found);
  }

  std::vector<std::weak_ptr<Dependent>> waiting;
  std::atomic<std::uint64_t> writes = 0;

 private:
  StorageId id_;
  StorageGuard guard_;
  KeyUser key_user_;
};

Stamp::Stamp(const c10::Storage& storage, std::weak_ptr<Dependent> dependent) {
  StorageIndex& index = storage_index();
  const std::scoped_lock lock(index.mutex);
  std::weak_ptr<Dependents>& entry = index.by_storage[storage.unsafeGetStorageImpl()];
  dependents_ = entry.lock();
  if (!dependents_) entry = dependents_ = std::make_shared<Dependents>(storage);
  writes_ = dependents_->writes;
  if (dependent.expired()) return;
  // A frozen weight is never written, so its list would otherwise grow with every step.
  auto& waiting = dependents_->waiting;
  if (waiting.size() == waiting.capacity())
    std::erase_if(waiting, [](const auto& each) { return each.expired(); });
  waiting.push_back(std::move(dependent));
}

bool Stamp::is_current() const { return dependents_->writes == writes_; }

void announce_write(const at::Tensor& tensor, std::string_view writer) {
  StorageIndex& index = storage_index();
  std::shared_ptr<Dependents> dependents;
  std::unique_lock lock(index.mutex);
  const auto found = index.by_storage.find(id_of(tensor));
  if (found != index.by_storage.end()) dependents = found->second.lock();
  if (!dependents) return;
  // Each leaves the list only once it has been told, since a copy can run out of memory and the
  // script can then try the write again.
  while (!dependents->waiting.empty()) {
    const std::weak_ptr<Dependent> next = std::move(dependents->waiting.back());
    dependents->waiting.pop_back();
    lock.unlock();
    try {
      if (const auto dependent = next.lock()) dependent->before_write(storage_of(tensor), writer);
    } catch (...) {
      lock.lock();
      dependents->waiting.push_back(next);
      throw;
    }
    lock.lock();
  }
  ++dependents->writes;
}

void announce_writes(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (!(arguments[i].isTensor() || arguments[i].isList()) || !changes(op, arguments, i)) continue;
    for_each_torch_tensor(arguments[i], [&](const at::Tensor& tensor) {
      announce_write(tensor, op.operator_name().name);
    });
  }
}

}  // namespace memplan::tape
