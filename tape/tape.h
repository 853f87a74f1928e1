// The tape follows a forward pass op by op, and gives each op and each value a key within its
// section. Those are the keys in a plan (docs/formats.md). The survey and the executor both derive
// from it, so that they agree on them.
#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <unordered_set>

#include "tape/dispatch.h"
#include "tape/fallback.h"
#include "tape/held.h"
#include "tape/saved.h"

namespace memplan::tape {

// The contents of one storage, from the write that made them until the next. Under a plan, a value
// that the backward pass may need has either `held` or `recipe`.
struct Value {
  std::string key;
  StorageGuard guard;
  std::uint32_t version = 0;
  bool is_repeatable = false;  // whether the op that made it can run again
  std::shared_ptr<Held> held{};
  std::shared_ptr<Recipe> recipe{};
  std::optional<Stamp> stamp{};                  // from when it got its recipe
  std::vector<std::weak_ptr<Recipe>> readers{};  // until it is held
  int index = -1;                                // among a survey's values

  // Takes the place of the recipe.
  void hold(std::shared_ptr<Held> contents);
  void add_reader(const std::shared_ptr<Recipe>& reader);
  // Whether its storage was overwritten by an op that this tape did not follow as a write.
  [[nodiscard]] bool is_stale() const;
};

struct Operand {
  at::Tensor tensor;
  std::shared_ptr<Value> value;  // null unless the tensor is plain
};

struct Output : Operand {
  std::size_t index;  // among the tensors that the op returns
};

using Tensors = std::vector<at::Tensor>;
// Does a call's work again, on tensors that stand for its inputs.
using Replay = std::function<Tensors(const Tensors& inputs)>;

// One call that the tape follows: of an op, or of a custom Function that counts as one.
struct Call {
  std::string key;
  const c10::OperatorHandle* op = nullptr;  // null for a Function
  std::vector<Operand> inputs{};
  std::shared_ptr<Value> target{};  // the value that it overwrites, if any
  bool can_repeat = false;
  // Runs it, and returns the values that it made.
  std::function<std::vector<Output>()> run{};
  // To be called before it runs.
  std::function<Replay()> make_replay{};
};

// A custom Function that writes only to the tensors that it makes. Its results are the tensors that
// it returns, and then those that it saves.
struct FunctionCall {
  std::string name;
  Tensors inputs;
  std::function<Tensors()> run;  // gives the tensors that it returns
  Replay replay;                 // gives all its results; empty if it cannot run again
};

class Tape {
 public:
  // `persistent` has the storages of parameters and buffers.
  Tape(c10::Device device, std::unordered_set<StorageId> persistent);
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;
  virtual ~Tape() = default;

  // It follows the calling thread from start() to stop().
  void start(const std::string& section);
  void next_section(const std::string& section);
  void stop();
  // These are weights that FSDP frees, and fills with the same values before the backward pass
  // needs them. Ops that run again read them where they are, and no write to them is followed.
  void add_refilled(const std::unordered_set<StorageId>& storages) {
    refilled_.insert(storages.begin(), storages.end());
  }
  // Autograd's hook for a tensor that it saves.
  std::shared_ptr<Saved> pack(const at::Tensor& tensor);
  // The sections that ran, and have keys in the plan of which none took effect.
  [[nodiscard]] virtual std::vector<std::string> unmatched_sections() const { return {}; }

  // For the fallback: runs the op on the calling thread's tape. False if no tape follows it.
  static bool take(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack);
  // Runs the Function as one op, so that the ops inside it are not followed. False if no tape
  // follows the calling thread.
  static bool take(const FunctionCall& function);
  // The calling thread's ops are not followed or counted until `resume` is called as often.
  static void pause();
  static void resume();

 protected:
  virtual void begin_section(const std::string& name) = 0;
  virtual void end_section(bool is_last) = 0;
  // Whether the op goes to run(). Other ops are only counted, which is much cheaper.
  [[nodiscard]] virtual bool follows(const std::string& key) const = 0;
  virtual void run(const Call& call) = 0;
  virtual void before_write(const at::Tensor& /*tensor*/) {}
  // `key` names the tensor's value if no op has.
  virtual Saved save(const std::shared_ptr<Kept>& kept, const std::string& key) = 0;

  // Whether it is on the tape's device, and can be rebuilt from its storage and geometry alone.
  [[nodiscard]] bool is_plain(const at::Tensor& tensor) const;
  [[nodiscard]] bool has_value(const at::Tensor& tensor) const {
    return values_.contains(id_of(tensor));
  }
  [[nodiscard]] bool is_persistent(const at::Tensor& tensor) const {
    return persistent_.contains(id_of(tensor));
  }
  [[nodiscard]] bool is_refilled(const at::Tensor& tensor) const {
    return !refilled_.empty() && refilled_.contains(id_of(tensor));
  }
  // A value that is not known yet is named `key`. Null unless the tensor is plain.
  std::shared_ptr<Value> value_of(const at::Tensor& tensor, const std::string& key);
  [[nodiscard]] c10::Device device() const { return device_; }

 private:
  struct Unsettled {
    std::shared_ptr<Saved> saved;
    std::shared_ptr<Kept> kept;
    at::Tensor tensor;
  };

  void follow(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack);
  void follow(const FunctionCall& function);
  // Calls `follow` with the tape, unless none follows this thread now.
  template <class Follow>
  static bool as_one_op(const Follow& follow);
  void add_inputs(Call& call, Tensors tensors);
  std::vector<Output> outputs_of(const Call& call, const Tensors& results);
  void distrust(const Tensors& tensors);
  void settle_all(c10::ArrayRef<c10::IValue> results);
  void settle(const Unsettled& each, c10::ArrayRef<c10::IValue> results);
  void bind(Saved& saved, const at::Tensor& tensor, c10::ArrayRef<c10::IValue> results) const;
  std::string next_key(std::string_view name);
  void forget_section();

  c10::Device device_;
  std::unordered_set<StorageId> persistent_;
  std::unordered_set<StorageId> refilled_;
  std::unordered_map<StorageId, std::shared_ptr<Value>> values_;
  std::map<std::string, int, std::less<>> counts_;
  std::optional<KeyUser> key_user_;
  Tape* outer_ = nullptr;
  bool is_in_op_ = false;
  // Autograd saves an op's results before the op returns, when they have no values yet. So what is
  // saved during an op waits here until it has returned.
  std::vector<Unsettled> unsettled_;
};

}  // namespace memplan::tape
