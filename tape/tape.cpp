#include "tape/tape.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "ops/probe/torch_values.h"
#include "tape/op_replay.h"

namespace memplan::tape {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

constexpr DispatchKeySet kNotPlain{
    DispatchKey::Python,           DispatchKey::Conjugate,           DispatchKey::Negative,
    DispatchKey::ZeroTensor,       DispatchKey::Functionalize,       DispatchKey::Batched,
    DispatchKey::FuncTorchBatched, DispatchKey::FuncTorchGradWrapper};

// Null on autograd's threads, although they inherit the dispatch key.
thread_local Tape* current = nullptr;
thread_local int pauses = 0;

}  // namespace

void Value::hold(std::shared_ptr<Held> contents) {
  held = std::move(contents);
  for (std::weak_ptr<Recipe>& reader : std::exchange(readers, {}))
    held->add_reader(std::move(reader));
  recipe = nullptr;
}

void Value::add_reader(const std::shared_ptr<Recipe>& reader) {
  if (held) {
    held->add_reader(reader);
  } else {
    readers.push_back(reader);
  }
}

bool Value::is_stale() const {
  return stamp ? !stamp->is_current() : held && !held->matches_original();
}

Tape::Tape(c10::Device device, std::unordered_set<StorageId> persistent)
    : device_(device), persistent_(std::move(persistent)) {}

void Tape::start(const std::string& section) {
  begin_section(section);
  outer_ = std::exchange(current, this);
  key_user_.emplace();
  turn_key_on();
}

void Tape::next_section(const std::string& section) {
  forget_section();
  end_section(false);
  begin_section(section);
}

void Tape::stop() {
  current = outer_;
  key_user_.reset();
  forget_section();
  end_section(true);
  turn_key_off_if_unused();
}

void Tape::forget_section() {
  values_.clear();
  counts_.clear();
}

std::string Tape::next_key(std::string_view name) {
  auto count = counts_.find(name);
  if (count == counts_.end()) count = counts_.emplace(name, 0).first;
  return count->first + '#' + std::to_string(count->second++);
}

bool Tape::is_plain(const at::Tensor& tensor) const {
  return !tensor.key_set().has_any(kNotPlain) && tensor.layout() == c10::kStrided &&
         !tensor.is_nested() && !tensor.is_quantized() && !tensor.is_inference() &&
         tensor.has_storage() && tensor.device() == device_ && tensor.numel() > 0 &&
         !is_refilled(tensor);
}

std::shared_ptr<Value> Tape::value_of(const at::Tensor& tensor, const std::string& key) {
  if (!is_plain(tensor)) return nullptr;
  std::shared_ptr<Value>& value = values_[id_of(tensor)];
  if (!value || value->version != version_of(tensor) || value->is_stale())
    value = std::make_shared<Value>(Value{key, guard_of(tensor), version_of(tensor)});
  return value;
}

std::shared_ptr<Saved> Tape::pack(const at::Tensor& tensor) {
  auto kept = std::make_shared<Kept>(tensor);
  auto saved = std::make_shared<Saved>([kept] { return kept->get(); });
  if (current != this) {
    bind(*saved, tensor, {});
  } else if (is_in_op_) {
    unsettled_.push_back({saved, std::move(kept), tensor});
  } else {
    settle({saved, std::move(kept), tensor}, {});
  }
  return saved;
}

void Tape::settle(const Unsettled& each, c10::ArrayRef<c10::IValue> results) {
  const std::string key = next_key("saved");
  if (!each.kept->is_intact()) return;
  *each.saved = save(each.kept, key);
  bind(*each.saved, each.tensor, results);
}

// `results` are those of the op that saved the tensor. There are none for a custom Function.
void Tape::bind(Saved& saved, const at::Tensor& tensor, c10::ArrayRef<c10::IValue> results) const {
  if (tensor.is_leaf()) {
    // No plan frees these, so holding them costs no memory. A view that a custom Function takes of
    // an activation only looks like one.
    const bool is_trained = tensor.requires_grad() && !tensor.is_view();
    const bool stays = is_trained || is_persistent(tensor) || !is_plain(tensor);
    saved.bind(tensor, Role::kInput, stays);
    return;
  }
  Role role = results.empty() ? Role::kUnknown : Role::kInput;
  for (const c10::IValue& result : results) {
    for_each_torch_tensor(result, [&](const at::Tensor& each) {
      if (each.is_same(tensor)) role = Role::kResult;
    });
  }
  saved.bind(tensor, role, false);
}

void Tape::pause() { ++pauses; }

void Tape::resume() { --pauses; }

template <class Follow>
bool Tape::as_one_op(const Follow& follow) {
  Tape* const tape = current;
  if (tape == nullptr || tape->is_in_op_ || pauses > 0) return false;
  tape->is_in_op_ = true;
  const auto leave = c10::make_scope_exit([tape] {
    tape->is_in_op_ = false;
    tape->unsettled_.clear();
  });
  follow(*tape);
  return true;
}

void Tape::settle_all(c10::ArrayRef<c10::IValue> results) {
  for (const Unsettled& each : std::exchange(unsettled_, {})) settle(each, results);
}

bool Tape::take(const c10::OperatorHandle& op, DispatchKeySet keys, c10::Stack* stack) {
  return as_one_op([&](Tape& tape) {
    tape.follow(op, keys, stack);
    tape.settle_all(torch::jit::last(*stack, op.schema().returns().size()));
  });
}

bool Tape::take(const FunctionCall& function) {
  return as_one_op([&](Tape& tape) {
    tape.follow(function);
    tape.settle_all({});
  });
}

void Tape::add_inputs(Call& call, Tensors tensors) {
  for (at::Tensor& tensor : tensors) {
    // Without a storage, as for a sparse tensor, writes to an operand could not be noticed.
    if (id_of(tensor) == nullptr) call.can_repeat = false;
    auto value = value_of(tensor, call.key + '<' + std::to_string(call.inputs.size()));
    call.inputs.push_back({std::move(tensor), std::move(value)});
  }
}

void Tape::follow(const FunctionCall& function) {
  const auto run_function = [&] {
    Tensors results = function.run();
    distrust(results);
    return results;
  };
  Call call{.key = next_key(function.name)};
  if (!follows(call.key)) {
    run_function();
    return;
  }
  call.can_repeat = function.replay && is_ordinary_forward_pass();
  add_inputs(call, function.inputs);
  call.make_replay = [&] { return function.replay; };
  call.run = [&] {
    Tensors results = run_function();
    for (const Unsettled& each : unsettled_) results.push_back(each.tensor);
    return outputs_of(call, results);
  };
  run(call);
}

void Tape::follow(const c10::OperatorHandle& op, DispatchKeySet keys, c10::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const auto run_op = [&] {
    announce_writes(op, arguments);
    op.redispatchBoxed(keys, stack);
  };
  if (is_view(op)) {
    if (!c10::GradMode::is_enabled()) distrust(tensors_in(arguments));
    run_op();
    return;
  }
  Call call{.key = next_key(name_of(op)), .op = &op};
  const bool is_followed = follows(call.key);
  if (is_followed) {
    call.can_repeat = is_repeatable(op, keys, arguments);
    add_inputs(call, tensors_in(arguments));
  }
  for (const at::Tensor& tensor : written_by(op, arguments)) {
    if (!is_plain(tensor)) {
      call.can_repeat = false;
      continue;
    }
    before_write(tensor);
    // The value ends here. Its version may not show that, since `.data` has its own counter.
    auto overwritten = values_.extract(id_of(tensor));
    if (overwritten && !call.target) call.target = std::move(overwritten.mapped());
  }
  if (!is_followed) {
    run_op();
    return;
  }
  call.make_replay = [&] { return replay_of(op, arguments); };
  call.run = [&] {
    run_op();
    return outputs_of(call, tensors_in(torch::jit::last(*stack, op.schema().returns().size())));
  };
  run(call);
}

std::vector<Output> Tape::outputs_of(const Call& call, const Tensors& results) {
  std::vector<Output> outputs;
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (!is_plain(results[i]) || has_value(results[i])) continue;
    auto value = value_of(results[i], i == 0 ? call.key : call.key + '.' + std::to_string(i));
    value->is_repeatable = call.can_repeat;
    outputs.push_back({{results[i], std::move(value)}, i});
  }
  return outputs;
}

// A custom Function may overwrite its input in a kernel of its own, and return it. All that the
// tape then sees is a view that is taken with gradients off. So after any such view, the op that
// made the tensor no longer counts as its source.
void Tape::distrust(const Tensors& tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (!is_plain(tensor)) continue;
    const auto found = values_.find(id_of(tensor));
    if (found != values_.end() && found->second->is_repeatable) values_.erase(found);
  }
}

}  // namespace memplan::tape
