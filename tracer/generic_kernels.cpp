#include "tracer/generic_kernels.h"

#include <array>

#include "tracer/install.h"
#include "tracer/session.h"
#include "tracer/traced_op.h"

namespace memplan::tracer {
namespace {

void trace_generically(const c10::OperatorHandle& op) {
  if (is_overridden(op)) return;
  override_kernel(op, c10::DispatchKey::CUDA,
                  [traced = std::make_shared<TracedOp>(op)](
                      const auto& /*op*/, auto /*keys*/, c10::Stack* stack) { (*traced)(*stack); });
}

BoxedKernel refusal(const char* cause_and_remedy) {
  return [=](const auto& /*op*/, auto /*keys*/, auto* /*stack*/) { refuse(cause_and_remedy); };
}

// Tensors of these kinds have kernels at other dispatch keys, which would reach the real driver.
void refuse_other_layouts() {
  // The Python package serves the coordinate layout, which sparse gradients have.
  const BoxedKernel sparse =
      refusal("sparse CUDA tensors other than gradients are not modelled: use dense ones");
  override_kernels({"aten::_to_sparse", "aten::_to_sparse.sparse_dim", "aten::_to_sparse_csr",
                    "aten::_to_sparse_csc", "aten::_to_sparse_bsr", "aten::_to_sparse_bsc"},
                   sparse);
  if (const auto op = find_op("aten::empty.memory_format"))
    override_kernel(*op, c10::DispatchKey::SparseCsrCUDA, sparse);
  override_kernels({"aten::_nested_tensor_from_mask", "aten::_nested_from_padded",
                    "aten::_nested_view_from_buffer", "aten::_nested_tensor_from_tensor_list"},
                   refusal("nested CUDA tensors are not modelled: pad the batch and pass a mask"));
  override_kernels(
      {"aten::quantize_per_tensor", "aten::quantize_per_tensor.tensor_qparams",
       "aten::quantize_per_tensor_dynamic", "aten::quantize_per_channel",
       "aten::_make_per_tensor_quantized_tensor", "aten::_make_per_channel_quantized_tensor"},
      refusal("quantized CUDA tensors are not modelled: use int8 tensors and scales"));
}

}  // namespace

std::span<const std::string_view> cuda_op_names() {
  static constexpr auto kNames = std::to_array<std::string_view>({
#include "cuda_ops.inc"
  });
  return kNames;
}

void install_generic_kernels() {
  refuse_other_layouts();
  for (const std::string_view name : cuda_op_names()) {
    if (const auto op = find_op(name)) trace_generically(*op);
  }
  // It is declared as the same on every device, but launches a kernel itself.
  if (const auto op = find_op("aten::mode.values")) trace_generically(*op);
  // Whatever else a CUDA build has registered must not run either.
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name :
       dispatcher.getAllOpNamesForDispatchKey(c10::DispatchKey::CUDA)) {
    const auto op = dispatcher.findSchema(name);
    if (op && name.name.starts_with("aten::")) trace_generically(*op);
  }
}

}  // namespace memplan::tracer
