#include "tape/watch.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <unordered_map>

#include "ops/probe/torch_values.h"
#include "tape/fallback.h"
#include "tape/storage.h"

namespace memplan::tape {

struct Watch::State {
  struct Entry {
    StorageGuard guard;
    std::int64_t token;
    bool reads;
  };

  OnUse on_use;
  std::unordered_map<StorageId, Entry> entries{};
  std::size_t prune_at = 0;
  std::optional<KeyUser> key_user{};  // while it is armed
};

// The mutex covers every watch's state. It is never held around `on_use`, which takes the GIL.
struct Watch::Armed {
  static Armed& all() {
    static auto* const instance = new Armed;
    return *instance;
  }

  std::mutex mutex;
  std::vector<std::shared_ptr<State>> watches;
  std::atomic<bool> is_empty = true;
};

Watch::Watch(OnUse on_use) : state_(std::make_shared<State>(std::move(on_use))) {}

Watch::~Watch() { close(); }

void Watch::add(const at::Tensor& tensor, std::int64_t token, bool reads) {
  const StorageId id = id_of(tensor);
  if (id == nullptr) return;
  const std::scoped_lock lock(Armed::all().mutex);
  if (state_->entries.size() > state_->prune_at) {
    std::erase_if(state_->entries, [](const auto& each) { return each.second.guard.expired(); });
    state_->prune_at = 2 * state_->entries.size();
  }
  state_->entries.insert_or_assign(id, State::Entry{guard_of(tensor), token, reads});
}

void Watch::clear() {
  const std::scoped_lock lock(Armed::all().mutex);
  state_->entries.clear();
}

void Watch::arm() {
  Armed& armed = Armed::all();
  const std::scoped_lock lock(armed.mutex);
  if (!state_->key_user) {
    state_->key_user.emplace();
    armed.watches.push_back(state_);
    armed.is_empty = false;
  }
  turn_key_on();
}

void Watch::close() {
  Armed& armed = Armed::all();
  const std::scoped_lock lock(armed.mutex);
  state_->key_user.reset();
  std::erase(armed.watches, state_);
  armed.is_empty = armed.watches.empty();
  turn_key_off_if_unused();
}

void Watch::report(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  struct Hit {
    std::shared_ptr<State> watch;
    StorageId storage;
    std::int64_t token;
    bool writes;
  };
  Armed& armed = Armed::all();
  if (armed.is_empty) return;
  std::vector<Hit> hits;
  std::unique_lock lock(armed.mutex);
  for (const std::shared_ptr<State>& watch : armed.watches) {
    if (watch->entries.empty()) continue;
    std::map<std::int64_t, Hit> by_token;
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      std::optional<Use> use;
      for_each_torch_tensor(arguments[i], [&](const at::Tensor& tensor) {
        const auto found = watch->entries.find(id_of(tensor));
        if (found == watch->entries.end()) return;
        if (!use) use = use_of(op, arguments, i);
        const State::Entry& entry = found->second;
        const bool writes = use == Use::kWrite;
        if (writes || (use == Use::kRead && entry.reads && !by_token.contains(entry.token)))
          by_token.insert_or_assign(entry.token, Hit{watch, found->first, entry.token, writes});
      });
    }
    for (auto& [token, hit] : by_token) hits.push_back(std::move(hit));
  }
  lock.unlock();
  for (const Hit& hit : hits) {
    // An earlier call may have cleared or closed the watch.
    lock.lock();
    const bool is_wanted = hit.watch->key_user && hit.watch->entries.contains(hit.storage);
    lock.unlock();
    const c10::impl::ExcludeDispatchKeyGuard own_ops_unseen(kKey);
    if (is_wanted) hit.watch->on_use(hit.token, op.operator_name().name, hit.writes);
  }
}

}  // namespace memplan::tape
