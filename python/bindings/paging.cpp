// Makes the plain tensors that stand for a paged one, without a trip through the dispatcher.
#include <ATen/EmptyTensor.h>

#include "core/errors.h"
#include "python/bindings/tensors.h"
#include "python/bindings/topics.h"

namespace memplan::bindings {
namespace {

// A tensor with the sizes, strides and dtype of `like`, whose own storage would start `offset`
// bytes into `storage`.
at::Tensor laid_over(c10::Storage storage, const at::Tensor& like, std::int64_t offset) {
  const auto item = static_cast<std::int64_t>(like.itemsize());
  const std::int64_t start = offset / item + like.storage_offset();
  const std::size_t needed = at::detail::computeStorageNbytes(
      like.sizes(), like.strides(), like.itemsize(), static_cast<std::size_t>(start));
  if (offset < 0 || needed > storage.nbytes()) throw Error("a paged tensor lies outside its home");
  const c10::DispatchKey key =
      c10::computeDispatchKey(like.scalar_type(), c10::kStrided, storage.device());
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                         c10::DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), start);
  return tensor;
}

}  // namespace

void bind_paging(py::module_& module) {
  module.def("lay_over", [](std::uintptr_t buffer, std::uintptr_t like, std::int64_t offset) {
    return to_python(laid_over(tensor_at(buffer).storage(), tensor_at(like), offset));
  });
  module.def("lay_over_meta", [](std::int64_t bytes, std::uintptr_t like) {
    const at::TensorBase memory = at::detail::empty_meta({bytes}, c10::kByte);
    return to_python(laid_over(memory.storage(), tensor_at(like), 0));
  });
}

}  // namespace memplan::bindings
