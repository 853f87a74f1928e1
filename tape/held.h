#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <functional>
#include <memory>
#include <optional>
#include <vector>

// A tensor's contents between the forward and the backward pass: kept, or offloaded.
namespace memplan::tape {

using StorageId = const c10::StorageImpl*;
// Keeps a storage's id from being used again, but not its memory.
using StorageGuard = c10::weak_intrusive_ptr<c10::StorageImpl>;

// Null if the tensor has no storage, as a sparse or an undefined one has not.
inline StorageId id_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}
inline StorageGuard guard_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().getWeakStorageImpl();
}
std::uint32_t version_of(const at::Tensor& tensor);
c10::Stream current_stream(c10::Device device);
at::Tensor bytes_of(const c10::Storage& storage);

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

// A tensor as it is. Under saved-tensor hooks, autograd leaves the check for writes to us.
class Kept {
 public:
  explicit Kept(const at::Tensor& tensor);
  [[nodiscard]] bool is_intact() const { return version_of(tensor_) == version_; }
  [[nodiscard]] const at::Tensor& get() const;

 private:
  at::Tensor tensor_;  // outside the graph, with the same version counter
  std::uint32_t version_;
};

// A storage's way to the host and back.
class Trip {
 public:
  virtual ~Trip() = default;
  // Makes the streams that could reuse the device's memory wait for the copy that is on its way.
  virtual void finish() = 0;
  virtual void fetch(const at::Tensor& bytes) = 0;
  // Makes the current stream wait for it too.
  virtual void wait() = 0;
};

// Starts the copy to the host, after the work on those streams.
using Send =
    std::function<std::shared_ptr<Trip>(const at::Tensor& bytes, const std::vector<c10::Stream>&)>;

// A whole storage, which all its views share, and which can leave the device.
class Held {
 public:
  explicit Held(const at::Tensor& tensor);

  // The original is about to be overwritten.
  void preserve();
  std::shared_ptr<Trip> send(const Send& start, const std::vector<c10::Stream>& streams);
  void release();
  void prefetch();
  c10::Storage storage();

 private:
  std::optional<Kept> kept_;
  c10::Device device_;
  std::int64_t bytes_;
  std::shared_ptr<Trip> trip_;
  std::optional<c10::Stream> fetched_on_;
  bool was_modified_ = false;
};

}  // namespace memplan::tape
