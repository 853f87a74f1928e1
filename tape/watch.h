// Tells the executor when the script is about to read or write chosen storages, through any alias.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "tape/dispatch.h"

namespace memplan::tape {

// Any thread may call any method.
class Watch {
 public:
  // Called before the op runs, once for each token that the op uses. The ops that it runs itself
  // are not seen, and what it throws reaches the op's caller.
  using OnUse = std::function<void(std::int64_t token, const std::string& op, bool writes)>;

  explicit Watch(OnUse on_use);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch();

  // Watches the tensor's storage, if it has one, without keeping its memory. Writes are always
  // reported. This replaces an earlier entry for the storage.
  void add(const at::Tensor& tensor, std::int64_t token, bool reads);
  void clear();
  // From now on it sees the calling thread's ops, and those of the backward passes that it starts.
  void arm();
  void close();

  // For the fallback: tells every armed watch of an op that is about to run.
  static void report(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

 private:
  struct State;
  struct Armed;

  std::shared_ptr<State> state_;  // shared, since `on_use` may destroy the watch
};

}  // namespace memplan::tape
