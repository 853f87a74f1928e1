#include "tracer/stand_ins.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include <cstring>

#include "tracer/device_memory.h"
#include "tracer/known_values.h"
#include "tracer/session.h"

namespace memplan::tracer {
namespace {

using c10::DispatchKey;

constexpr Bytes kMaxHostInference = kGiB;
constexpr const char* kShapeRemedy =
    "give it one with torch.library.register_fake, or measure it with `memplan calibrate`";

c10::IValue substituted(const c10::IValue& value, c10::Device device,
                        const Substitute& substitute) {
  if (value.isTensor()) return value.toTensor().defined() ? substitute(value.toTensor()) : value;
  if (value.isDevice() && !value.toDevice().is_cpu()) return device;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList items(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef())
    items.push_back(substituted(item, device, substitute));
  return items;
}

bool has_shape_function(const OpTraits& op) {
  if (op.handle.hasKernelForDispatchKey(DispatchKey::Meta)) return true;
  // A custom op's device-independent body may launch kernels, so it is never run.
  return !op.custom &&
         (op.handle.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
          op.handle.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional) ||
          op.handle.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd));
}

Value::List infer_on_host(const OpTraits& op, Arguments arguments) {
  Bytes total = 0;
  for (const c10::IValue& argument : arguments) {
    for_each_torch_tensor(argument,
                          [&](const at::Tensor& t) { total += to_spec(t).storage_bytes(); });
  }
  if (!op.handle.hasKernelForDispatchKey(DispatchKey::CPU) || total > kMaxHostInference) {
    refuse(op.name + " has no shape rule: " + kShapeRemedy);
  }
  const c10::Stack results = call_with(op, arguments, c10::kCPU, [](const at::Tensor& t) {
    if (t.is_cuda() && !t.is_floating_point() && is_known(t)) return values_of(t).clone();
    return t.is_cpu() ? t : host_zeros(t.scalar_type(), t.sizes(), t.strides());
  });
  recorder().assume_of("These ops have no shape rule, so their CPU kernels gave the shapes",
                       op.name);
  return describe_results(op, results, true);
}

}  // namespace

c10::Stack call_with(const OpTraits& op, Arguments arguments, c10::Device device,
                     const Substitute& substitute) {
  // Its own generator, so that the script's random numbers on the CPU stay as in a real run.
  static const auto* const generator = new at::Generator(at::detail::createCPUGenerator());
  const Unobserved unobserved;
  c10::Stack stack;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (op.parameters[i].is_generator) {
      stack.push_back(device.is_cpu() ? c10::IValue(*generator) : c10::IValue());
    } else {
      stack.push_back(substituted(arguments[i], device, substitute));
    }
  }
  // A kernel with several out= tensors returns references to them, after torch has emptied the
  // stack. NOLINTNEXTLINE(performance-unnecessary-copy-initialization)
  const c10::Stack kept = stack;
  op.handle.callBoxed(stack);
  return stack;
}

at::Tensor meta_like(const at::Tensor& tensor) {
  return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

at::Tensor host_zeros(c10::ScalarType dtype, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  const at::Tensor tensor = at::detail::empty_strided_cpu(sizes, strides, dtype);
  if (tensor.numel() > 0) std::memset(tensor.data_ptr(), 0, tensor.storage().nbytes());
  return tensor;
}

Value::List describe_results(const OpTraits& op, const c10::Stack& results, bool ran_on_host) {
  Value::List values;
  for (std::size_t i = 0; i < results.size(); ++i) {
    for_each_tensor(values.emplace_back(to_value(results[i])), [&](TensorSpec& tensor) {
      if (!tensor.defined()) return;
      if (ran_on_host) tensor.place = Place::kDevice;
      tensor.offset = 0;
      // A shape function may return a view of something larger, which the kernel would not.
      if (op.returned[i] < 0 && op.base != "empty_strided" && tensor.on_device())
        tensor = tensor.like();
      tensor.argument = op.returned[i];
    });
  }
  return values;
}

Value::List infer_results(const OpTraits& op, Arguments arguments) {
  if (op.returned.empty()) return {};
  if (!has_shape_function(op)) return infer_on_host(op, arguments);
  try {
    const c10::Stack results = call_with(op, arguments, c10::kMeta, [](const at::Tensor& t) {
      return t.is_cpu() ? t : meta_like(t);
    });
    return describe_results(op, results, false);
  } catch (const c10::NotImplementedError&) {
    return infer_on_host(op, arguments);
  } catch (const std::exception& error) {
    if (!op.custom) throw;
    // A shape that depends on values, as in non-maximum suppression, has no meta kernel.
    if (op.handle.hasKernelForDispatchKey(DispatchKey::CPU)) return infer_on_host(op, arguments);
    const std::string_view cause = error.what();
    refuse("the shape rule of " + op.name + " is missing or failed (" +
           std::string(cause.substr(0, cause.find('\n'))) + "): " + kShapeRemedy);
  }
}

OpCost model_call(const OpCall& call, const Target& target) {
  const OpTraits op(op_of(call));
  c10::Stack arguments;
  for (std::size_t i = 0; i < call.arguments.size(); ++i) {
    arguments.push_back(
        from_value(call.arguments[i], *op.handle.schema().arguments()[i].type(),
                   [](const TensorSpec& spec) -> at::Tensor {
                     const c10::ScalarType dtype = to_scalar_type(spec.dtype);
                     if (spec.on_device())
                       return at::detail::empty_strided_meta(spec.sizes, spec.strides, dtype);
                     const at::Tensor host = host_zeros(dtype, spec.sizes, spec.strides);
                     if (spec.place == Place::kNumber)
                       host.unsafeGetTensorImpl()->set_wrapped_number(true);
                     return host;
                   }));
  }
  return model_cost(call, target, [&] { return infer_results(op, arguments); }, op.kind());
}

}  // namespace memplan::tracer
