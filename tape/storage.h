// Small tools for storages: their identities, views of them, and copies.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

namespace memplan::tape {

using StorageId = const c10::StorageImpl*;
// A weak reference. It lets the memory go, but keeps another storage from getting the same id.
using StorageGuard = c10::weak_intrusive_ptr<c10::StorageImpl>;

// Empty for a tensor that has none, such as a sparse or an undefined one.
inline const c10::Storage& storage_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage();
}
inline StorageId id_of(const at::Tensor& tensor) {
  return storage_of(tensor).unsafeGetStorageImpl();
}
inline StorageGuard guard_of(const at::Tensor& tensor) {
  return storage_of(tensor).getWeakStorageImpl();
}
std::uint32_t version_of(const at::Tensor& tensor);
c10::Stream current_stream(c10::Device device);
at::Tensor bytes_of(const c10::Storage& storage);
// A clone that nothing observes. It is made on the current stream, so that it precedes a write
// there, and can be read on `reader`.
at::Tensor copy_for(c10::Stream reader, const at::Tensor& tensor);

// Where a tensor lies in its storage.
struct Geometry {
  explicit Geometry(const at::Tensor& tensor);
  [[nodiscard]] at::Tensor over(const c10::Storage& storage) const;
  bool operator==(const Geometry&) const = default;

  c10::ScalarType dtype;
  std::int64_t offset;
  c10::DimVector sizes;
  c10::DimVector strides;
};

}  // namespace memplan::tape
