#include "tape/held.h"

#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "ops/probe/torch_values.h"
#include "tape/dispatch.h"

namespace memplan::tape {
namespace {

void check_intact(bool is_intact) {
  TORCH_CHECK(is_intact,
              "a tensor that the backward pass needs has been modified by an inplace operation");
}

c10::DispatchKey backend_of(const c10::Storage& storage) {
  return c10::computeDispatchKey(c10::kByte, c10::kStrided, storage.device());
}

at::Tensor alias_of(const at::Tensor& tensor) {
  const Unobserved unobserved;
  return tensor.tensor_data();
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

Geometry::Geometry(const at::Tensor& tensor)
    : dtype(tensor.scalar_type()),
      offset(tensor.storage_offset()),
      sizes(tensor.sizes()),
      strides(tensor.strides()) {}

at::Tensor Geometry::over(const c10::Storage& storage) const {
  return make_view(storage, backend_of(storage), dtype, sizes, strides, offset);
}

Kept::Kept(const at::Tensor& tensor) : tensor_(alias_of(tensor)), version_(version_of(tensor_)) {}

const at::Tensor& Kept::get() const {
  check_intact(is_intact());
  return tensor_;
}

Held::Held(const at::Tensor& tensor)
    : kept_(tensor),
      device_(tensor.device()),
      bytes_(static_cast<std::int64_t>(tensor.storage().nbytes())) {}

void Held::preserve() {
  if (!kept_ || fetched_on_ || !kept_->is_intact()) return;
  const Unobserved unobserved;
  kept_ = Kept(bytes_of(kept_->get().storage()).clone());
  if (trip_) trip_->finish();
}

std::shared_ptr<Trip> Held::send(const Send& start, const std::vector<c10::Stream>& streams) {
  if (kept_->is_intact()) trip_ = start(bytes_of(kept_->get().storage()), streams);
  return trip_;
}

void Held::release() {
  was_modified_ = !kept_->is_intact();
  kept_.reset();
}

void Held::prefetch() {
  if (kept_) return;
  const at::Tensor bytes = at::empty({bytes_}, at::TensorOptions(device_).dtype(c10::kByte));
  trip_->fetch(bytes);
  kept_.emplace(bytes);
  fetched_on_ = current_stream(device_);
}

c10::Storage Held::storage() {
  check_intact(!was_modified_);
  prefetch();
  const at::Tensor& tensor = kept_->get();
  if (fetched_on_) {
    trip_->finish();
    if (const c10::Stream stream = current_stream(device_); stream != *fetched_on_) {
      trip_->wait();
      tensor.record_stream(stream);
    }
  }
  return tensor.storage();
}

}  // namespace memplan::tape
