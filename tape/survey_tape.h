#pragma once

#include "core/survey.h"
#include "tape/tape.h"

namespace memplan::tape {

// Under the tracer: notes each section's graph for the planner, and drops what autograd saves.
class SurveyTape final : public Tape {
 public:
  using Runs = std::vector<SectionRun>;

  SurveyTape(c10::Device device, std::unordered_set<StorageId> persistent,
             std::shared_ptr<Runs> runs);

 private:
  struct Dropped;

  void begin_section(const std::string& name) override;
  void end_section(bool is_last) override;
  [[nodiscard]] bool follows(const std::string& /*key*/) const override { return true; }
  void run(const Call& call) override;
  Saved save(const std::shared_ptr<Kept>& kept, const std::string& key) override;

  SurveyValue& note(const Operand& operand, int producer = -1);
  std::shared_ptr<Dropped> drop(const at::Tensor& tensor, const std::string& key);

  std::shared_ptr<Runs> runs_;
  std::map<std::pair<StorageId, std::uint32_t>, std::shared_ptr<Dropped>> dropped_;
};

}  // namespace memplan::tape
