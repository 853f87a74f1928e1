// Holds a tensor's contents from the forward to the backward pass, on the device or on the host.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tape/dependents.h"

namespace memplan::tape {

// A tensor's version at one moment. Under saved-tensor hooks, autograd leaves its check to us.
class Version {
 public:
  explicit Version(const at::Tensor& tensor);
  [[nodiscard]] bool is_current() const;
  // Raises autograd's error unless it is current.
  void check() const;
  // Makes writes to `alias` count as writes to the original tensor.
  void share_with(const at::Tensor& alias) const;

 private:
  c10::VariableVersion counter_;
  std::uint32_t number_;
};

// A tensor that stays where it is, as autograd would keep it.
class Kept {
 public:
  explicit Kept(const at::Tensor& tensor);
  [[nodiscard]] bool is_intact() const { return version_.is_current(); }
  // Throws unless it is intact.
  [[nodiscard]] const at::Tensor& get() const;

 private:
  at::Tensor tensor_;  // an alias outside the graph, so that it forms no reference cycle
  Version version_;
};

// The copies that take one storage to the host and back. Python makes them (activations.py).
class Trip {
 public:
  virtual ~Trip() = default;
  // Makes the streams that could reuse the device's memory wait for the latest copy.
  virtual void finish() = 0;
  // Starts the copy back into `bytes`.
  virtual void fetch(const at::Tensor& bytes) = 0;
  // Makes the current stream wait for the latest copy too.
  virtual void wait() = 0;
};

// Starts the copy to the host, after the work that is queued on those streams.
using Send =
    std::function<std::shared_ptr<Trip>(const at::Tensor& bytes, const std::vector<c10::Stream>&)>;

class Recipe;

// The contents of a whole storage, which all its views share, and which can be offloaded. If they
// are overwritten while a recipe still has to read them, it makes a copy first.
class Held final : public Dependent, public std::enable_shared_from_this<Held> {
 public:
  // Recipes will read it on the stream `home`.
  static std::shared_ptr<Held> of(const at::Tensor& tensor, c10::Stream home);
  Held(const at::Tensor& tensor, c10::Stream home);

  // Whether the storage that it was made from still has these contents.
  [[nodiscard]] bool matches_original() const { return stamps_.front().is_current(); }
  void add_reader(std::weak_ptr<Recipe> recipe) { readers_.push_back(std::move(recipe)); }

  // An offload is send(), then release() once the copy is safe, and later prefetch().
  std::shared_ptr<Trip> send(const Send& start, const std::vector<c10::Stream>& streams);
  void release();
  void prefetch();
  // On the device, ready for the current stream. `key` names the value in an error.
  c10::Storage storage(const std::string& key);

 private:
  void before_write(const c10::Storage& storage, std::string_view writer) override;

  std::optional<Kept> kept_;   // empty while it is only on the host
  std::vector<Stamp> stamps_;  // of the original storage, and then of the fetched one
  std::vector<std::weak_ptr<Recipe>> readers_;
  c10::Stream home_;
  std::int64_t bytes_;
  std::shared_ptr<Trip> trip_;
  std::optional<c10::Stream> fetched_on_;
  bool was_modified_ = false;  // by a write that was not announced
  bool is_abandoned_ = false;  // overwritten when nothing needed it
};

// A recipe's operand that is not plain (see Tape::is_plain), so that a storage and a geometry
// cannot stand for it. It too is copied before it is overwritten.
class KeptOperand final : public Dependent {
 public:
  // `key` names the op that reads it, on the stream `home`.
  static std::shared_ptr<KeptOperand> of(const at::Tensor& tensor, std::string key,
                                         c10::Stream home);
  // One that is made directly sees only the writes that change its version.
  KeptOperand(const at::Tensor& tensor, std::string key, c10::Stream home);

  [[nodiscard]] const at::Tensor& get() const;

 private:
  void before_write(const c10::Storage& storage, std::string_view writer) override;

  Kept kept_;
  std::vector<Stamp> stamps_;
  std::string key_;
  c10::Stream home_;
  std::size_t bytes_;    // of its storage
  std::string lost_to_;  // the op that overwrote it, if no faithful copy could be made
};

}  // namespace memplan::tape
