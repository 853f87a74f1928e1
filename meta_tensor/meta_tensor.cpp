#include "meta_tensor/meta_tensor.h"

#include <ATen/ops/empty.h>

#include <mutex>
#include <unordered_set>

#include "memory/allocator.h"
#include "ops/notation.h"
#include "tracer/generic_kernels.h"
#include "tracer/stand_ins.h"
#include "tracer/tracer.h"

namespace memplan {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using tracer::OpTraits;

// PyTorch itself does not use this key, so it can mark MetaTensors.
constexpr DispatchKey kKey = DispatchKey::TESTING_ONLY_GenericWrapper;

struct Meter {
  std::mutex mutex;
  Target target = make_target(find_gpu("h100"), tracer::torch_version(), process_environment);
  MeasurementLookup find_measurement;
  std::unique_ptr<Allocator> allocator = make_allocator({}, {});
  std::map<std::string, Footprint> footprints;
};

// Never destroyed, because tensors may be freed while the process exits.
Meter& meter() {
  static auto* const instance = new Meter;
  return *instance;
}

void release(void* context) {
  const std::unique_ptr<Allocator::Handle> handle(static_cast<Allocator::Handle*>(context));
  const std::scoped_lock lock(meter().mutex);
  meter().allocator->free(*handle);
  // Empty the cache, so that one experiment's blocks do not affect the next one's.
  if (meter().allocator->stats().allocated.current == 0) meter().allocator->empty_cache();
}

c10::Storage allocate(Bytes bytes) {
  c10::Storage storage = make_storage(bytes, c10::GetAllocator(c10::kMeta));
  if (bytes > 0) {
    const std::scoped_lock lock(meter().mutex);
    storage.set_data_ptr_noswap(
        {nullptr, new Allocator::Handle(meter().allocator->allocate(bytes, 0, {}).value()), release,
         c10::kMeta});
  }
  return storage;
}

// True for ops with a CUDA kernel, and for composites that would take another path on the meta
// device than on CUDA.
bool has_footprint(const OpTraits& op) {
  static const std::unordered_set<std::string_view> kernels(tracer::cuda_op_names().begin(),
                                                            tracer::cuda_op_names().end());
  static const std::unordered_set<std::string_view> by_device{
      "convolution", "scaled_dot_product_attention", "batch_norm", "native_dropout", "rms_norm"};
  const auto& results = op.handle.schema().returns();
  const bool is_view = !results.empty() && results[0].alias_info() != nullptr && op.returned[0] < 0;
  const bool only_metadata =
      is_view || op.base == "set_" || op.base == "resize_" || op.base == "is_set_to";
  return !only_metadata && (kernels.contains(op.name) || by_device.contains(op.base));
}

Footprint footprint_of(const OpTraits& op, Arguments arguments) {
  OpCall call = op.describe(arguments);
  std::replace(call.arguments.begin(), call.arguments.end(), Value{std::string("meta")},
               Value{std::string("cuda")});
  const std::string text = to_text(call);
  std::unique_lock lock(meter().mutex);
  if (const auto found = meter().footprints.find(text); found != meter().footprints.end())
    return found->second;
  const Target target = meter().target;
  const MeasurementLookup find = op.base.starts_with("empty") ? nullptr : meter().find_measurement;
  lock.unlock();
  std::optional<OpCost> cost = find ? find(text) : std::nullopt;
  if (!cost)
    cost =
        model_cost(call, target, [&] { return tracer::infer_results(op, arguments); }, op.kind());
  lock.lock();
  return meter().footprints[text] = cost->steady;
}

c10::Stack act_out(const OpTraits& op, Arguments arguments) {
  const Footprint footprint = footprint_of(op, arguments);
  std::vector<c10::Storage> blocks;
  for (const Step& step : footprint.steps) {
    if (step.kind == StepKind::kAllocate) blocks.push_back(allocate(step.bytes));
    if (step.kind == StepKind::kFree) blocks.at(static_cast<std::size_t>(step.block)) = {};
  }
  const auto make_tensor = [&](const TensorSpec& spec) -> at::Tensor {
    const c10::ScalarType dtype = to_scalar_type(spec.dtype);
    if (!spec.on_device()) return tracer::host_zeros(dtype, spec.sizes, spec.strides);
    c10::Storage storage =
        spec.block >= 0 ? blocks.at(static_cast<std::size_t>(spec.block)) : allocate(0);
    at::Tensor tensor = spec.argument >= 0
                            ? arguments.at(static_cast<std::size_t>(spec.argument)).toTensor()
                            : at::Tensor(at::detail::make_tensor_base<c10::TensorImpl>(
                                  c10::Storage(storage), DispatchKeySet({DispatchKey::Meta, kKey}),
                                  c10::scalarTypeToTypeMeta(dtype)));
    if (spec.argument >= 0 && tensor.sizes() == c10::IntArrayRef(spec.sizes)) return tensor;
    if (spec.block >= 0) tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(spec.sizes, spec.strides, spec.offset);
    return tensor;
  };
  c10::Stack results;
  for (std::size_t i = 0; i < op.returned.size(); ++i) {
    results.push_back(
        from_value(footprint.results.at(i), *op.handle.schema().returns()[i].type(), make_tensor));
  }
  return results;
}

bool is_on_meta(Arguments arguments) {
  bool found = false;
  for (const c10::IValue& argument : arguments) {
    found = found || (argument.isDevice() && argument.toDevice().is_meta());
    for_each_torch_tensor(
        argument, [&](const at::Tensor& t) { found = found || (t.defined() && t.is_meta()); });
  }
  return found;
}

void intercept(const c10::OperatorHandle& handle, DispatchKeySet keys, c10::Stack* stack) {
  const OpTraits op(handle);
  const bool composite = handle.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) ||
                         handle.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd);
  const bool on_meta = is_on_meta(op.arguments(*stack));
  TORCH_CHECK(!on_meta || op.base != "_local_scalar_dense", "a MetaTensor has no values");
  if (on_meta && has_footprint(op)) {
    const c10::impl::ExcludeDispatchKeyGuard plain(kKey);
    op.give(*stack, act_out(op, op.arguments(*stack)));
  } else if (on_meta && composite && op.base != "copy_") {
    // Run the C++ composite that CUDA runs, by dispatching to a backend that has no kernels of its
    // own. The meta device may have a Python decomposition in its place.
    const MetaTensorScope scope;
    handle.redispatchBoxed(DispatchKeySet(DispatchKey::PrivateUse3), stack);
  } else {
    handle.redispatchBoxed(keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, kKey), stack);
  }
}

at::Tensor wrap(const at::Tensor& tensor) {
  const MetaTensorScope scope;
  const auto elements = static_cast<std::int64_t>(tensor.storage().nbytes() / tensor.itemsize());
  return at::empty({elements}, at::device(c10::kMeta).dtype(tensor.dtype()))
      .as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset());
}

}  // namespace

MetaTensorScope::MetaTensorScope() {
  [[maybe_unused]] static const auto* const registration =
      new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerFallback(
          kKey, c10::KernelFunction::makeFromBoxedFunction<intercept>(), "memplan"));
}

MetaTensor::MetaTensor(const at::Tensor& tensor) : at::Tensor(wrap(tensor)) {}

Bytes MetaTensor::current_memory() {
  const std::scoped_lock lock(meter().mutex);
  return meter().allocator->stats().allocated.current;
}

Bytes MetaTensor::current_peak_memory() {
  const std::scoped_lock lock(meter().mutex);
  return meter().allocator->stats().allocated.peak;
}

void MetaTensor::reset_peak_memory() {
  const std::scoped_lock lock(meter().mutex);
  meter().allocator->reset_peaks();
}

void MetaTensor::configure(const GpuProfile& gpu, MeasurementLookup find_measurement) {
  const std::scoped_lock lock(meter().mutex);
  meter().target = make_target(gpu, tracer::torch_version(), process_environment);
  meter().find_measurement = std::move(find_measurement);
  meter().footprints.clear();
}

std::map<std::string, std::string> MetaTensor::cached_calls() {
  const std::scoped_lock lock(meter().mutex);
  std::map<std::string, std::string> texts;
  for (const auto& [call, footprint] : meter().footprints) texts[call] = to_text(footprint);
  return texts;
}

}  // namespace memplan
