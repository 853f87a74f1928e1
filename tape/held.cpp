#include "tape/held.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "core/errors.h"

namespace memplan::tape {
namespace {

at::Tensor alias_of(const at::Tensor& tensor) {
  const Unobserved unobserved;
  return tensor.tensor_data();
}

// Resizing a storage object is not an op. A wrapper's storage need not have its contents.
std::size_t storage_bytes(const at::Tensor& tensor) {
  const bool has_contents = tensor.has_storage() && !tensor.key_set().has(c10::DispatchKey::Python);
  return has_contents ? tensor.storage().nbytes() : 0;
}

[[noreturn]] void refuse_unseen_write(const std::string& what) {
  throw Unsupported("the plan needs " + what +
                    " in the backward pass, and it was changed in place where the plan could not "
                    "copy it first, such as on another thread or in a compiled kernel: change a "
                    "clone() of it, or change it after the backward pass");
}

}  // namespace

Version::Version(const at::Tensor& tensor)
    : counter_(tensor.unsafeGetTensorImpl()->version_counter()), number_(version_of(tensor)) {}

bool Version::is_current() const {
  return !counter_.enabled() || counter_.current_version() == number_;
}

void Version::check() const {
  TORCH_CHECK(is_current(),
              "a tensor that the backward pass needs has been modified by an inplace operation");
}

void Version::share_with(const at::Tensor& alias) const {
  if (!alias.is_inference()) alias.unsafeGetTensorImpl()->set_version_counter(counter_);
}

Kept::Kept(const at::Tensor& tensor) : tensor_(alias_of(tensor)), version_(tensor_) {}

const at::Tensor& Kept::get() const {
  version_.check();
  return tensor_;
}

std::shared_ptr<Held> Held::of(const at::Tensor& tensor, c10::Stream home) {
  auto held = std::make_shared<Held>(tensor, home);
  held->stamps_.emplace_back(tensor.storage(), held);
  return held;
}

Held::Held(const at::Tensor& tensor, c10::Stream home)
    : kept_(tensor), home_(home), bytes_(static_cast<std::int64_t>(tensor.storage().nbytes())) {}

void Held::before_write(const c10::Storage& storage, std::string_view /*writer*/) {
  if (!kept_ || !kept_->is_intact() || !kept_->get().storage().is_alias_of(storage)) return;
  // Only recipes want the old contents. Saved tensors follow the write: see SavedStorage.
  is_abandoned_ = std::ranges::all_of(readers_, &std::weak_ptr<Recipe>::expired);
  if (!is_abandoned_) kept_ = Kept(copy_for(home_, bytes_of(storage)));
  // The write must not overtake a copy to the host.
  if (trip_) {
    trip_->finish();
    if (current_stream(home_.device()) != home_) trip_->wait();
  }
}

std::shared_ptr<Trip> Held::send(const Send& start, const std::vector<c10::Stream>& streams) {
  if (kept_->is_intact() && !is_abandoned_)
    trip_ = start(bytes_of(kept_->get().storage()), streams);
  return trip_;
}

void Held::release() {
  was_modified_ = !kept_->is_intact();
  kept_.reset();
}

void Held::prefetch() {
  if (kept_) return;
  const at::Tensor bytes = at::empty({bytes_}, at::TensorOptions(home_.device()).dtype(c10::kByte));
  trip_->fetch(bytes);
  kept_.emplace(bytes);
  stamps_.emplace_back(bytes.storage(), weak_from_this());
  fetched_on_ = current_stream(home_.device());
}

c10::Storage Held::storage(const std::string& key) {
  prefetch();
  if (was_modified_ || !kept_->is_intact()) refuse_unseen_write(key);
  const at::Tensor& tensor = kept_->get();
  // Resizing a storage object is not an op.
  if (std::cmp_less(tensor.storage().nbytes(), bytes_)) refuse_unseen_write(key);
  if (fetched_on_) {
    trip_->finish();
    if (const c10::Stream stream = current_stream(home_.device()); stream != *fetched_on_) {
      trip_->wait();
      tensor.record_stream(stream);
    }
  }
  return tensor.storage();
}

std::shared_ptr<KeptOperand> KeptOperand::of(const at::Tensor& tensor, std::string key,
                                             c10::Stream home) {
  auto operand = std::make_shared<KeptOperand>(tensor, std::move(key), home);
  operand->stamps_.emplace_back(storage_of(tensor), operand);
  // Each alias of a wrapper subclass may have a storage of its own.
  const at::Tensor& alias = operand->kept_.get();
  if (id_of(alias) != id_of(tensor)) operand->stamps_.emplace_back(storage_of(alias), operand);
  return operand;
}

KeptOperand::KeptOperand(const at::Tensor& tensor, std::string key, c10::Stream home)
    : kept_(tensor), key_(std::move(key)), home_(home), bytes_(storage_bytes(tensor)) {}

void KeptOperand::before_write(const c10::Storage& storage, std::string_view writer) {
  if (stamps_.empty() || !kept_.is_intact()) return;
  const at::Tensor& tensor = kept_.get();
  at::Tensor copy;
  if (tensor.key_set().has(c10::DispatchKey::Python)) {
    // Its storage need not have its contents. A clone closes gaps between the elements, and with
    // other strides a kernel may round differently.
    copy = copy_for(home_, tensor);
    if (copy.strides() != tensor.strides()) lost_to_ = writer;
  } else {
    copy = tensor.variable_data();
    copy.unsafeGetTensorImpl()->set_storage_keep_dtype(
        copy_for(home_, bytes_of(storage)).storage());
  }
  kept_ = Kept(copy);
  stamps_.clear();
}

const at::Tensor& KeptOperand::get() const {
  if (!lost_to_.empty()) {
    throw Unsupported("the plan recomputes " + key_ + " in the backward pass, and " + lost_to_ +
                      " has overwritten its operand: write after the backward pass, or give the "
                      "op a clone() of that operand");
  }
  if (!kept_.is_intact() || storage_bytes(kept_.get()) < bytes_)
    refuse_unseen_write("an operand of " + key_);
  return kept_.get();
}

}  // namespace memplan::tape
