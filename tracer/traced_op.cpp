#include "tracer/traced_op.h"

#include <c10/util/SmallVector.h>

#include <atomic>

#include "core/errors.h"
#include "ops/notation.h"
#include "ops/op_time.h"
#include "tracer/attribution.h"
#include "tracer/blas_workspaces.h"
#include "tracer/device_memory.h"
#include "tracer/identities.h"
#include "tracer/known_values.h"
#include "tracer/session.h"
#include "tracer/stand_ins.h"

namespace memplan::tracer {

// A footprint, with what each of its blocks is recorded as.
struct Script {
  explicit Script(Footprint source) : footprint(std::move(source)) {
    for (const Step& step : footprint.steps) {
      if (step.kind != StepKind::kAllocate) continue;
      blocks.push_back({.bytes = step.bytes,
                        .upper_bytes = step.upper_bytes,
                        .category = Category::kWorkspace,
                        .optional = step.optional});
    }
    for (const Value& result : footprint.results) {
      for_each_tensor(result, [&](const TensorSpec& tensor) {
        if (tensor.block < 0) return;
        Allocation& block = blocks.at(static_cast<std::size_t>(tensor.block));
        block.category = Category::kTemporary;
        block.shape = recorder().intern(tensor.shape_text());
      });
    }
  }

  Footprint footprint;
  std::vector<Allocation> blocks;
};

namespace {

using Storages = c10::SmallVector<c10::Storage, 8>;

Storages run_steps(const Script& script) {
  Storages storages;
  c10::DataPtr blas;
  c10::DataPtr blas_lt;
  for (const Step& step : script.footprint.steps) {
    if (is_off_device() && step.kind != StepKind::kAllocate && step.kind != StepKind::kFree)
      continue;
    if (step.kind != StepKind::kBlasLt) {
      blas_lt.clear();
      blas.clear();
    }
    switch (step.kind) {
      case StepKind::kAllocate:
        storages.emplace_back(c10::Storage::use_byte_size_t(), step.bytes,
                              allocate_device(script.blocks[storages.size()]), device_allocator(),
                              /*resizable=*/true);
        break;
      case StepKind::kFree:
        storages[static_cast<std::size_t>(step.block)] = {};
        break;
      case StepKind::kBlas:
        blas = use_blas_workspace(false);
        break;
      case StepKind::kBlasLt:
        blas_lt = use_blas_workspace(true);
        break;
      case StepKind::kEmptyCache:
        recorder().mark(EventKind::kEmptyCache);
        break;
    }
  }
  return storages;
}

// An argument that the op returns, resized if it is an out= tensor of another shape.
at::Tensor returned_argument(const TensorSpec& spec, Arguments arguments, Storages& storages) {
  const at::Tensor& tensor = arguments.at(static_cast<std::size_t>(spec.argument)).toTensor();
  if (!on_device(tensor) || tensor.sizes() == c10::IntArrayRef(spec.sizes)) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(spec.sizes, spec.strides);
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  const Bytes needed = spec.storage_bytes() + tensor.storage_offset() * item_bytes(spec.dtype);
  if (needed <= static_cast<Bytes>(storage.nbytes())) return tensor;
  if (spec.block < 0) {
    resize_storage(storage, needed);
  } else {
    c10::Storage& grown = storages[static_cast<std::size_t>(spec.block)];
    storage.set_data_ptr_noswap(grown.set_data_ptr({}));
    storage.set_nbytes(static_cast<std::size_t>(needed));
  }
  return tensor;
}

at::Tensor make_result(const TensorSpec& spec, Arguments arguments, Storages& storages) {
  if (spec.argument >= 0) return returned_argument(spec, arguments, storages);
  const c10::ScalarType dtype = to_scalar_type(spec.dtype);
  if (!spec.on_device()) return host_zeros(dtype, spec.sizes, spec.strides);
  c10::Storage storage = spec.block >= 0 ? storages[static_cast<std::size_t>(spec.block)]
                                         : make_storage(0, device_allocator());
  return make_view(std::move(storage), c10::DispatchKey::CUDA, dtype, spec.sizes, spec.strides,
                   spec.offset);
}

void keep_for_good(c10::Storage storage) {
  static auto* const kept = new std::vector<c10::Storage>;
  const std::scoped_lock lock(recorder().mutex());
  kept->push_back(std::move(storage));
}

void check_devices(const OpTraits& op, Arguments arguments) {
  for (const c10::IValue& argument : arguments) {
    if (argument.isDevice() && argument.toDevice().is_cuda() && argument.toDevice().has_index()) {
      check_device(argument.toDevice().index());
      if (argument.toDevice() != own_device()) {
        recorder().assume("What a rank puts on another rank's GPU is counted on its own.",
                          current_site());
      }
    }
    for_each_torch_tensor(argument, [&](const at::Tensor& tensor) {
      TORCH_CHECK(
          !tensor.defined() || tensor.is_cuda() || tensor.dim() == 0 || op.takes_host_tensors,
          "Expected all tensors to be on the same device, but ", op.name, " got tensors on ",
          own_device(), " and on ", tensor.device());
    });
  }
}

}  // namespace

struct TracedOp::Memo {
  Memo(const OpTraits& op, const OpCall& call, OpCost cost)
      : steady(std::move(cost.steady)),
        provenance(cost.provenance),
        time(time_of(call, op.kind(), steady.footprint, session().target.gpu)) {
    // A short measurement is mostly the wait for the device.
    if (cost.seconds > 1e-4) time.seconds = cost.seconds;
    if (cost.first) first.emplace(std::move(*cost.first));
    for (const Script* script : {&steady, first ? &*first : &steady}) {
      if (script->footprint.results.size() != op.returned.size()) {
        throw BadInput("the footprint of " + op.name + " does not match its schema in this torch");
      }
    }
    if (op.custom && provenance == Provenance::kMeasured) {
      recorder().assume("Compiled kernels are taken to allocate as they did on blank operands.");
    } else if (op.custom) {
      recorder().assume_of("These kernels are opaque, so only their results are counted", op.name);
    } else if (provenance == Provenance::kEstimated) {
      recorder().assume_of("The workspace of these ops is an estimate", op.name);
    }
  }

  Script steady;
  std::optional<Script> first;
  Provenance provenance;
  OpTime time;
  std::atomic<bool> has_run{false};
};

const OpTraits& TracedOp::traits() {
  std::call_once(traits_made_, [this] { traits_ = std::make_unique<OpTraits>(handle_); });
  return *traits_;
}

std::shared_ptr<TracedOp::Memo> TracedOp::memo_for(Arguments arguments) {
  const OpTraits& op = traits();
  std::string key;
  key.reserve(256);
  op.append_key(arguments, key);
  {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(session_, session().number) != session().number) memos_.clear();
    if (const auto found = memos_.find(key); found != memos_.end()) return found->second;
  }
  // Unlocked, since a shape function or the lookup may need Python's lock.
  check_devices(op, arguments);
  const OpCall call = op.describe(arguments);
  std::optional<OpCost> cost;
  if (const auto& find = session().options.find_measurement; find) cost = find(to_text(call));
  if (!cost) {
    cost =
        model_cost(call, session().target, [&] { return infer_results(op, arguments); }, op.kind());
  }
  auto memo = std::make_shared<Memo>(op, call, std::move(*cost));
  const std::scoped_lock lock(mutex_);
  return memos_.try_emplace(std::move(key), std::move(memo)).first->second;
}

c10::Stack TracedOp::run(Memo& memo, Arguments arguments) {
  const bool is_first = memo.first && !is_off_device() && !memo.has_run.exchange(true);
  const Script& script = is_first ? *memo.first : memo.steady;
  c10::SmallVector<Recorder::Ticket, 8> operands;
  for (const c10::IValue& argument : arguments) {
    for_each_torch_tensor(argument, [&](const at::Tensor& tensor) {
      if (const Block* block = find_block(tensor)) operands.push_back(block->ticket);
    });
  }
  if (!is_off_device()) {
    recorder().add_op(current_site(), memo.provenance, memo.time,
                      {operands.data(), operands.size()});
  }
  Storages storages = run_steps(script);
  const std::function<at::Tensor(const TensorSpec&)> make_tensor = [&](const TensorSpec& spec) {
    return make_result(spec, arguments, storages);
  };
  c10::Stack results;
  const auto& declared = handle_.schema().returns();
  for (std::size_t i = 0; i < declared.size(); ++i) {
    results.push_back(from_value(script.footprint.results[i], *declared[i].type(), make_tensor));
  }
  for (std::size_t i = 0; i < storages.size(); ++i) {
    if (storages[i] && script.blocks[i].category == Category::kWorkspace)
      keep_for_good(storages[i]);
  }
  identify_op(traits(), arguments, results);
  return results;
}

c10::Stack TracedOp::allocate(Arguments arguments) {
  enter_op(traits().text);
  return run(*memo_for(arguments), arguments);
}

c10::Stack TracedOp::allocate(Arguments arguments, const Value::List& results) {
  const OpTraits& op = traits();
  enter_op(op.text);
  const OpCall call = op.describe(arguments);
  Memo memo(op, call, model_cost(call, session().target, [&] { return results; }));
  return run(memo, arguments);
}

void TracedOp::operator()(c10::Stack& stack) {
  const OpTraits& op = traits();
  const Arguments arguments = op.arguments(stack);
  c10::Stack results = allocate(arguments);
  propagate_values(op, arguments, results);
  op.give(stack, std::move(results));
}

}  // namespace memplan::tracer
