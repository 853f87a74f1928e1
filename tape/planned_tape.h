// The tape of a planned run. It keeps, offloads or recomputes each saved tensor, as the plan says.
// Any choice gives the same gradients.
#pragma once

#include <mutex>

#include "tape/recipe.h"
#include "tape/tape.h"

namespace memplan::tape {

// The keys that a plan lists for one section.
struct Decisions {
  std::unordered_set<std::string> recompute;
  std::unordered_set<std::string> offload;
};

class PlannedTape final : public Tape {
 public:
  using Plan = std::unordered_map<std::string, Decisions>;  // by section

  PlannedTape(c10::Device device, std::unordered_set<StorageId> persistent,
              std::shared_ptr<const Plan> plan, Send send);

  [[nodiscard]] std::vector<std::string> unmatched_sections() const override;

 private:
  class Offloads;
  struct Holder {
    StorageGuard guard;
    std::uint32_t version;
    std::weak_ptr<Held> held;
  };

  void begin_section(const std::string& name) override;
  void end_section(bool is_last) override;
  [[nodiscard]] bool follows(const std::string& key) const override;
  void run(const Call& call) override;
  void before_write(const at::Tensor& tensor) override;
  Saved save(const std::shared_ptr<Kept>& kept, const std::string& key) override;

  void release_what_left();
  bool is_at_home();
  [[nodiscard]] std::shared_ptr<Held> holder_of(const at::Tensor& tensor) const;
  [[nodiscard]] bool stays(const at::Tensor& tensor) const;
  View view_of(const Operand& operand, bool may_recompute);
  std::shared_ptr<SavedStorage> saved_storage_of(const at::Tensor& tensor);

  std::shared_ptr<const Plan> plan_;
  Send send_;
  const Decisions* decisions_ = nullptr;
  std::map<std::string, bool> has_matched_;  // for each section with keys that has run
  bool* section_has_matched_ = nullptr;
  std::unordered_set<std::string> sources_;  // the ops after which offloaded values are named
  std::vector<c10::Stream> streams_;         // all that were used; the first is "home"
  std::shared_ptr<Offloads> offloads_;
  // A backward pass has a thread for each device, and any of them may unpack.
  std::shared_ptr<std::recursive_mutex> unpacking_ = std::make_shared<std::recursive_mutex>();
  std::unordered_map<StorageId, Holder> holders_;
  std::unordered_map<StorageId, std::weak_ptr<Kept>> kept_;
  std::unordered_map<StorageId, std::weak_ptr<SavedStorage>> saved_storages_;
  // Offloads whose copies have started, and whose memory is not freed yet.
  std::vector<std::pair<std::weak_ptr<Held>, std::shared_ptr<Trip>>> leaving_;
};

}  // namespace memplan::tape
