// Ops that only change which memory a tensor sees.
#include <ATen/EmptyTensor.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "ops/probe/torch_values.h"
#include "tracer/attribution.h"
#include "tracer/device_memory.h"
#include "tracer/install.h"

namespace memplan::tracer {
namespace {

void grow_to_fit(const at::Tensor& tensor) {
  static const TextId op = recorder().intern("aten::resize_");
  if (tensor.numel() == 0) return;
  const std::size_t needed =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                       static_cast<std::size_t>(tensor.storage_offset()));
  if (needed <= tensor.storage().nbytes()) return;
  enter_op(op);
  resize_storage(*tensor.storage().unsafeGetStorageImpl(), static_cast<Bytes>(needed));
}

// For an op that changes its first argument and returns it.
BoxedKernel in_place(void (*change)(const at::Tensor&, Arguments)) {
  return [=](const c10::OperatorHandle& op, auto /*keys*/, c10::Stack* stack) {
    const std::size_t count = op.schema().arguments().size();
    const Arguments arguments = torch::jit::last(*stack, count);
    change(arguments[0].toTensor(), arguments.slice(1));
    torch::jit::drop(*stack, count - op.schema().returns().size());
  };
}

void resize(const at::Tensor& self, Arguments arguments) {
  const at::DimVector sizes = arguments[0].toDimVector();
  at::detail::check_size_nonnegative(sizes);
  if (self.sizes() != c10::IntArrayRef(sizes))
    self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (!arguments[1].isNone())
    self.unsafeGetTensorImpl()->empty_tensor_restride(arguments[1].toMemoryFormat());
  grow_to_fit(self);
}

// set_(), set_(storage) and set_(storage, offset, sizes, strides).
void set_storage(const at::Tensor& self, Arguments arguments) {
  c10::Storage storage =
      arguments.empty() ? make_storage(0, device_allocator()) : arguments[0].toStorage();
  TORCH_CHECK(storage.device_type() == c10::kCUDA,
              "Attempted to set the storage of a tensor on "
              "cuda to a storage on ",
              storage.device());
  const bool shaped = arguments.size() == 4;
  const at::DimVector sizes =
      shaped ? arguments[2].toDimVector()
             : at::DimVector{static_cast<std::int64_t>(storage.nbytes() / self.itemsize())};
  const at::DimVector strides = shaped ? arguments[3].toDimVector() : at::DimVector{};
  c10::TensorImpl& tensor = *self.unsafeGetTensorImpl();
  tensor.set_storage_keep_dtype(std::move(storage));
  tensor.set_storage_offset(shaped ? arguments[1].toInt() : 0);
  if (strides.empty()) {
    tensor.set_sizes_contiguous(sizes);
  } else {
    tensor.set_sizes_and_strides(sizes, strides);
  }
  grow_to_fit(self);
}

void record_stream(const at::Tensor& self, Arguments arguments) {
  recorder().assume(
      "A block passed to record_stream is free again by the next allocation; on a busy GPU it "
      "is held longer.");
  c10::impl::VirtualGuardImpl(c10::kCUDA)
      .recordDataPtrOnStream(self.storage().data_ptr(), arguments[0].toStream());
}

}  // namespace

void install_storage_kernels() {
  // Their CPU kernels touch only metadata, and keep the tensor's device.
  override_kernels({"aten::as_strided", "aten::view", "aten::_reshape_alias", "aten::unfold",
                    "aten::view_as_real", "aten::view_as_complex", "aten::set_.source_Tensor",
                    "aten::is_set_to"},
                   [](const c10::OperatorHandle& op, auto /*keys*/, c10::Stack* stack) {
                     op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
                   });
  override_kernels({"aten::_efficientzerotensor"}, [](const c10::OperatorHandle& /*op*/,
                                                      auto /*keys*/, c10::Stack* stack) {
    const Arguments arguments = torch::jit::last(*stack, 5);
    const auto dtype = arguments[1].toOptional<c10::ScalarType>();
    const at::Tensor zeros = at::detail::make_tensor_base<c10::TensorImpl>(
        make_storage(0, device_allocator()),
        c10::DispatchKeySet({c10::DispatchKey::CUDA, c10::DispatchKey::ZeroTensor}),
        c10::scalarTypeToTypeMeta(c10::dtype_or_default(dtype)));
    zeros.unsafeGetTensorImpl()->set_sizes_contiguous(arguments[0].toDimVector());
    torch::jit::drop(*stack, 5);
    stack->emplace_back(zeros);
  });
  override_kernels({"aten::resize_"}, in_place(resize));
  override_kernels(
      {"aten::set_", "aten::set_.source_Storage", "aten::set_.source_Storage_storage_offset"},
      in_place(set_storage));
  override_kernels({"aten::record_stream"}, in_place(record_stream));
}

}  // namespace memplan::tracer
