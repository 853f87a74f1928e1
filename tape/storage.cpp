#include "tape/storage.h"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "ops/probe/torch_values.h"
#include "tape/dispatch.h"

namespace memplan::tape {
namespace {

c10::DispatchKey backend_of(const c10::Storage& storage) {
  return c10::computeDispatchKey(c10::kByte, c10::kStrided, storage.device());
}

}  // namespace

std::uint32_t version_of(const at::Tensor& tensor) {
  const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

at::Tensor bytes_of(const c10::Storage& storage) {
  return make_view(storage, backend_of(storage), c10::kByte,
                   {static_cast<std::int64_t>(storage.nbytes())}, {1}, 0);
}

at::Tensor copy_for(c10::Stream reader, const at::Tensor& tensor) {
  const Unobserved unobserved;
  // A torch.func transform would wrap the copy.
  const c10::impl::ExcludeDispatchKeyGuard no_transforms(
      c10::DispatchKeySet{c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                          c10::DispatchKey::FuncTorchDynamicLayerBackMode});
  at::Tensor copy = tensor.clone();
  if (copy.is_cpu() || copy.device() != reader.device()) return copy;
  if (const c10::Stream stream = current_stream(copy.device()); stream != reader) {
    c10::Event copied(reader.device_type());
    copied.record(stream);
    copied.block(reader);
    copy.record_stream(reader);
  }
  return copy;
}

Geometry::Geometry(const at::Tensor& tensor)
    : dtype(tensor.scalar_type()),
      offset(tensor.storage_offset()),
      sizes(tensor.sizes()),
      strides(tensor.strides()) {}

at::Tensor Geometry::over(const c10::Storage& storage) const {
  return make_view(storage, backend_of(storage), dtype, sizes, strides, offset);
}

}  // namespace memplan::tape
