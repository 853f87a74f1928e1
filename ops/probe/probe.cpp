#include "ops/probe/probe.h"

#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/zeros.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <chrono>
#include <set>

#include "core/errors.h"
#include "ops/probe/allocation_log.h"
#include "ops/probe/torch_values.h"

namespace memplan {
namespace {

void set_flags(const MathFlags& flags) {
  at::Context& context = at::globalContext();
  context.setDeterministicAlgorithms(flags.deterministic, /*warn_only=*/true);
  for (const auto op : {at::Float32Op::MATMUL, at::Float32Op::CONV, at::Float32Op::RNN}) {
    context.setFloat32Precision(
        at::Float32Backend::CUDA, op,
        flags.tf32 ? at::Float32Precision::TF32 : at::Float32Precision::IEEE);
  }
  context.setBenchmarkCuDNN(flags.cudnn_benchmark);
  context.setDeterministicCuDNN(flags.cudnn_deterministic);
  context.setUserEnabledCuDNN(!flags.cudnn_disabled);
  c10::set_default_dtype(c10::scalarTypeToTypeMeta(to_scalar_type(flags.default_dtype)));
}

// Found at run time, so that memplan builds with no CUDA headers and loads with no CUDA libraries.
void clear_blas_workspaces() {
  static void* const function = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return library != nullptr ? dlsym(library, "_ZN2at4cuda21clearCublasWorkspacesEv") : nullptr;
  }();
  if (function == nullptr) throw Unsupported("measuring ops needs a CUDA build of torch");
  reinterpret_cast<void (*)()>(function)();
}

// Made-up operands. Floats are 0.5, which is a valid probability and divisor. The rest are 0, which
// is a valid index.
class Operands {
 public:
  Operands(const OpCall& call, const c10::FunctionSchema& schema, c10::Device device)
      : device_(device) {
    for (std::size_t i = 0; i < call.arguments.size(); ++i) {
      // The tensors of a list share one storage, so an optimizer's lists take the memory of one
      // parameter rather than of the model.
      Bytes largest = 0;
      for_each_tensor(call.arguments[i],
                      [&](const TensorSpec& t) { largest = std::max(largest, t.storage_bytes()); });
      c10::Storage shared;
      stack.push_back(
          from_value(call.arguments[i], *schema.arguments()[i].type(),
                     [&](const TensorSpec& spec) { return make(spec, largest, shared); }));
      if (stack.back().isDevice() && stack.back().toDevice().is_cuda()) stack.back() = device;
    }
  }

  c10::Stack stack;
  std::unordered_map<const void*, Bytes> blocks;

 private:
  at::Tensor make(const TensorSpec& spec, Bytes largest, c10::Storage& shared) {
    const c10::Device device = spec.on_device() ? device_ : c10::Device(c10::kCPU);
    const bool shares = spec.on_device() && shared;
    const Bytes bytes = spec.on_device() ? largest : spec.storage_bytes();
    const c10::Storage storage =
        shares ? shared : at::zeros({bytes}, at::device(device).dtype(c10::kByte)).storage();
    const auto view = [&](c10::IntArrayRef sizes, c10::IntArrayRef strides, std::int64_t offset) {
      return make_view(storage, device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU,
                       to_scalar_type(spec.dtype), sizes, strides, offset);
    };
    if (!shares && is_floating(spec.dtype))
      view({bytes / item_bytes(spec.dtype)}, {1}, 0).fill_(0.5);
    if (spec.on_device()) {
      shared = storage;
      blocks[storage.data()] = bytes;
    }
    at::Tensor tensor = view(spec.sizes, spec.strides, spec.offset);
    if (spec.place == Place::kNumber)
      tensor.fill_(1).unsafeGetTensorImpl()->set_wrapped_number(true);
    return tensor;
  }

  c10::Device device_;
};

TensorSpec locate(const at::Tensor& result, const AllocationLog& log, const Operands& operands,
                  int returned_argument, c10::Device device) {
  TensorSpec spec = to_spec(result);
  if (!spec.defined()) return spec;
  if (device.is_cpu()) spec.place = Place::kDevice;
  spec.argument = returned_argument;
  spec.block = log.block_at(result.storage().data());
  spec.offset = spec.block >= 0 ? result.storage_offset() : 0;
  if (!spec.on_device() || spec.block >= 0 || spec.argument >= 0 || spec.numel() == 0) return spec;
  for (std::size_t i = 0; i < operands.stack.size(); ++i) {
    if (operands.stack[i].isTensor() && operands.stack[i].toTensor().defined() &&
        operands.stack[i].toTensor().is_set_to(result)) {
      spec.argument = static_cast<int>(i);
      return spec;
    }
  }
  throw Unsupported("it returns a view of an argument, which a footprint cannot express");
}

// Turns the allocations of cuBLAS's persistent blocks into kBlas and kBlasLt steps, and renumbers
// the other blocks.
void mark_blas_steps(Footprint& footprint, const BlasWorkspaces& workspaces) {
  std::set<int> accounted;
  for (const Step& step : footprint.steps) {
    if (step.kind == StepKind::kFree) accounted.insert(step.block);
  }
  for (const Value& result : footprint.results) {
    for_each_tensor(result, [&](const TensorSpec& t) { accounted.insert(t.block); });
  }
  std::vector<int> renumbered;
  int next = 0;
  for (Step& step : footprint.steps) {
    if (step.kind == StepKind::kFree)
      step.block = renumbered.at(static_cast<std::size_t>(step.block));
    if (step.kind != StepKind::kAllocate) continue;
    const bool kept = !accounted.contains(static_cast<int>(renumbered.size()));
    if (kept && (step.bytes == workspaces.blas || step.bytes == workspaces.lt)) {
      step = {.kind = step.bytes == workspaces.blas ? StepKind::kBlas : StepKind::kBlasLt};
    }
    renumbered.push_back(step.kind == StepKind::kAllocate ? next++ : -1);
  }
  for (Value& result : footprint.results) {
    for_each_tensor(result, [&](TensorSpec& t) {
      if (t.block >= 0) t.block = renumbered.at(static_cast<std::size_t>(t.block));
    });
  }
}

// Marks each block that is freed in the very next step. In a cuDNN convolution that is the
// workspace, and cuDNN can make do with a smaller one.
void mark_optional_workspaces(Footprint& footprint) {
  int block = 0;
  for (std::size_t i = 0; i + 1 < footprint.steps.size(); ++i) {
    if (footprint.steps[i].kind != StepKind::kAllocate) continue;
    footprint.steps[i].optional =
        footprint.steps[i + 1] == Step{.kind = StepKind::kFree, .block = block++};
  }
}

Footprint observe(const c10::OperatorHandle& op, const OpCall& call, c10::Device device,
                  const BlasWorkspaces& workspaces) {
  const Operands operands(call, op.schema(), device);
  if (device.is_cuda()) clear_blas_workspaces();
  const auto log = std::make_shared<AllocationLog>(device, operands.blocks);
  c10::Stack results = operands.stack;
  {
    const c10::DebugInfoGuard listening(c10::DebugInfoKind::PROFILER_STATE, log);
    op.callBoxed(results);
    log->finish();
  }
  if (log->ran_short()) throw Error("memory ran short, so the op did not run as it would alone");

  Footprint footprint{.steps = log->steps(), .results = {}};
  const std::vector<int> returned = returned_arguments(op.schema());
  for (std::size_t i = 0; i < results.size(); ++i) {
    std::vector<TensorSpec> located;
    for_each_torch_tensor(results[i], [&](const at::Tensor& t) {
      located.push_back(locate(t, *log, operands, returned[i], device));
    });
    auto next = located.begin();
    for_each_tensor(footprint.results.emplace_back(to_value(results[i])),
                    [&](TensorSpec& t) { t = *next++; });
  }
  mark_blas_steps(footprint, workspaces);
  const bool convolution =
      call.op.starts_with("aten::cudnn_convolution") || call.op == "aten::convolution_backward";
  if (convolution && !call.flags.cudnn_disabled) mark_optional_workspaces(footprint);
  return footprint;
}

double time_one_call(const c10::OperatorHandle& op, const OpCall& call, c10::Device device) {
  const auto wait = [&] {
    if (device.is_cuda()) c10::impl::VirtualGuardImpl(c10::kCUDA).synchronizeDevice(device.index());
  };
  Operands operands(call, op.schema(), device);
  wait();
  const auto start = std::chrono::steady_clock::now();
  op.callBoxed(operands.stack);
  wait();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

Measurement measure(const OpCall& call, c10::Device device, const BlasWorkspaces& workspaces) {
  const c10::OperatorHandle op = op_of(call);
  if (device.is_cuda()) at::globalContext().lazyInitDevice(c10::kCUDA);

  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  struct RestoreFlags {
    ~RestoreFlags() { set_flags({}); }
  };
  const RestoreFlags restore;
  set_flags(call.flags);
  Measurement measurement;
  measurement.first = observe(op, call, device, workspaces);
  measurement.steady = observe(op, call, device, workspaces);
  measurement.seconds = time_one_call(op, call, device);
  return measurement;
}

}  // namespace memplan
