// Learns an op's result shapes or values by running it on meta or CPU tensors, which stand in for
// the device's.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <functional>

#include "ops/footprint_model.h"
#include "tracer/op_traits.h"

namespace memplan::tracer {

// Hides the tracer's own ops from autograd, autocast and the script's modes.
class Unobserved {
 public:
  Unobserved() { at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::ALL_DISABLED); }
  Unobserved(const Unobserved&) = delete;
  Unobserved& operator=(const Unobserved&) = delete;
  ~Unobserved() { at::impl::PythonTorchFunctionTLS::set_disabled_state(functions_); }

 private:
  at::impl::TorchFunctionDisabledState functions_ =
      at::impl::PythonTorchFunctionTLS::get_disabled_state();
  at::AutoDispatchBelowADInplaceOrView below_autograd_;
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
};

using Substitute = std::function<at::Tensor(const at::Tensor&)>;

// Calls the op on `device`, with `substitute` applied to each defined tensor.
c10::Stack call_with(const OpTraits& op, Arguments arguments, c10::Device device,
                     const Substitute& substitute);

// The same sizes and strides on the meta device.
at::Tensor meta_like(const at::Tensor& tensor);
at::Tensor host_zeros(c10::ScalarType dtype, c10::IntArrayRef sizes, c10::IntArrayRef strides);

// Describes the results of a stand-in call as they would be on the device.
Value::List describe_results(const OpTraits& op, const c10::Stack& results, bool ran_on_host);

// Describes the op's results, from its meta kernel or else from its CPU kernel run on zeros.
Value::List infer_results(const OpTraits& op, Arguments arguments);

// The modelled cost of a described call. It works without the virtual device.
OpCost model_call(const OpCall& call, const Target& target);

}  // namespace memplan::tracer
