#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <unordered_set>

#include "tape/dispatch.h"
#include "tape/fallback.h"
#include "tape/held.h"

namespace memplan::tape {

class Recipe;

// The contents of one storage, until something writes to it.
struct Value {
  std::string key;
  StorageGuard guard;
  std::uint32_t version = 0;
  bool is_repeatable = false;  // the op that made it is
  std::shared_ptr<Held> held{};
  std::shared_ptr<Recipe> recipe{};
  int index = -1;  // in a survey
};

struct Operand {
  at::Tensor tensor;
  std::shared_ptr<Value> value;  // null unless the tensor is plain
};

struct Output : Operand {
  std::size_t index;  // among the op's tensors
};

struct Call {
  std::string key;
  const c10::OperatorHandle& op;
  c10::ArrayRef<c10::IValue> arguments;  // until it runs
  std::vector<Operand> inputs;
  std::shared_ptr<Value> target;  // what it overwrites
  bool can_repeat;
  // Runs it, and gives the new values.
  std::function<std::vector<Output>()> run;
};

// What autograd holds in a saved tensor's place.
struct Saved {
  std::function<at::Tensor()> unpack;
};

// Follows a forward pass op by op, and names each op and each tensor's contents within its section.
// The keys are those of a plan's sections: see docs/formats.md.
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
  std::shared_ptr<Saved> pack(const at::Tensor& tensor);

  // For the fallback: runs the op on the calling thread's tape. False if no tape follows it.
  static bool take(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack);

 protected:
  virtual void begin_section(const std::string& name) = 0;
  virtual void end_section(bool is_last) = 0;
  [[nodiscard]] virtual bool follows(const std::string& key) const = 0;
  virtual void run(const Call& call) = 0;
  virtual void before_write(const at::Tensor& /*tensor*/) {}
  virtual Saved save(const std::shared_ptr<Kept>& kept, const std::string& key) = 0;

  // Whether its storage and strides say all there is to it.
  [[nodiscard]] bool is_plain(const at::Tensor& tensor) const;
  [[nodiscard]] bool has_value(const at::Tensor& tensor) const {
    return values_.contains(id_of(tensor));
  }
  [[nodiscard]] bool is_persistent(const at::Tensor& tensor) const {
    return persistent_.contains(id_of(tensor));
  }
  // One that is not known yet takes `key`. Null unless the tensor is plain.
  std::shared_ptr<Value> value_of(const at::Tensor& tensor, const std::string& key);
  [[nodiscard]] c10::Device device() const { return device_; }

 private:
  void follow(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack);
  std::vector<Output> outputs_of(const Call& call, c10::ArrayRef<c10::IValue> results);
  void distrust(c10::ArrayRef<c10::IValue> arguments);
  void settle_saves();
  std::string next_key(std::string_view name);
  void forget_section();

  c10::Device device_;
  std::unordered_set<StorageId> persistent_;
  std::unordered_map<StorageId, std::shared_ptr<Value>> values_;
  std::map<std::string, int, std::less<>> counts_;
  std::optional<KeyUser> key_user_;
  Tape* outer_ = nullptr;
  bool is_in_op_ = false;
  // Autograd saves an op's results before the op returns, and so before they have their values.
  std::vector<std::pair<std::shared_ptr<Saved>, std::shared_ptr<Kept>>> unsettled_;
};

}  // namespace memplan::tape
