#include "planner/estimates.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "core/errors.h"
#include "memory/breakdown.h"
#include "planner/timeline.h"
#include "planner/transfer_time.h"

namespace memplan::planner {
namespace {

// Adds up the ops and allocations of one op, one module or the update.
class Account {
 public:
  void run(const Op& op, Phase phase) {
    const double seconds = static_cast<double>(op.nanoseconds) * kNano;
    ++sum_.kernels;
    sum_.flops += std::min(op.flops, INT64_MAX - sum_.flops);
    sum_.seconds += seconds;
    if (phase == Phase::kForward) sum_.forward_seconds += seconds;
  }

  void use(AllocationId parameter, Bytes bytes) {
    if (parameters_.insert(parameter).second) sum_.parameter_bytes += bytes;
  }

  // A negative `change` is a free.
  void hold(Category category, Bytes change) {
    if (category == Category::kActivation) sum_.saved_bytes += std::max<Bytes>(change, 0);
    if (category == Category::kTemporary) temporary_.add(change);
    if (category == Category::kWorkspace) workspace_.add(change);
  }

  [[nodiscard]] Estimate total() const {
    Estimate all = sum_;
    all.temporary_bytes = temporary_.peak;
    all.workspace_bytes = workspace_.peak;
    return all;
  }

 private:
  Estimate sum_;
  Gauge temporary_;
  Gauge workspace_;
  std::unordered_set<AllocationId> parameters_;
};

// Charges each op and allocation of a step to its op, to its modules and to the update.
class Ledger {
 public:
  explicit Ledger(const Trace& trace) : trace_(trace), categories_(categorize(trace)) {}

  void run(std::size_t index) {
    const Op& op = trace_.ops[index];
    ops_.emplace_back(op.site, Account());
    charge(ops_.size(), op.site,
           [&](Account& account) { account.run(op, trace_.sites[op.site].phase); });
    for (const AllocationId id : operands_of(trace_, index)) {
      if (categories_[id] != Category::kParameter) continue;
      const Allocation& parameter = trace_.allocations[id];
      charge(ops_.size(), op.site, [&](Account& account) { account.use(id, parameter.bytes); });
      if (used_.insert(id).second)
        order_.emplace_back(trace_.texts[parameter.name], parameter.bytes);
    }
  }

  void note(const Event& event) {
    if (event.kind == EventKind::kAlloc) makers_[event.allocation] = ops_.size();
    if (event.kind != EventKind::kAlloc && event.kind != EventKind::kFree) return;
    const auto maker = makers_.find(event.allocation);
    const Allocation& allocation = trace_.allocations[event.allocation];
    if (maker == makers_.end() || allocation.pinned) return;
    const Bytes change = event.kind == EventKind::kAlloc ? allocation.bytes : -allocation.bytes;
    // A recomputed activation was not held for the backward pass, so it counts as a temporary.
    const bool is_recomputed = categories_[event.allocation] == Category::kActivation &&
                               trace_.sites[allocation.site].phase == Phase::kRecompute;
    const Category category = is_recomputed ? Category::kTemporary : categories_[event.allocation];
    charge(maker->second, allocation.site,
           [&](Account& account) { account.hold(category, change); });
  }

  [[nodiscard]] Estimates close() const {
    Estimates all{.ops = {}, .modules = {}, .update = update_.total(), .parameter_order = order_};
    for (const auto& [site, account] : ops_) all.ops.emplace_back(site, account.total());
    for (const auto& [name, account] : modules_) all.modules.emplace_back(name, account.total());
    return all;
  }

 private:
  // Calls `entry` on each account that `site` belongs to. `op` counts from 1, and 0 is no op.
  template <class Entry>
  void charge(std::size_t op, SiteId site, const Entry& entry) {
    if (op > 0) entry(ops_[op - 1].second);
    if (trace_.sites[site].phase == Phase::kOptimizer) entry(update_);
    for (const std::size_t module : lineage(trace_.sites[site].module))
      entry(modules_[module].second);
  }

  // The indices of a module and its ancestors: "net.inner" gives those of "net" and "net.inner".
  const std::vector<std::size_t>& lineage(TextId module) {
    const auto [entry, is_new] = lineages_.try_emplace(module);
    const std::string& path = trace_.texts[module];
    for (std::size_t end = 0; is_new && end < path.size();) {
      end = std::min(path.find('.', end + 1), path.size());
      const auto [known, added] = indices_.try_emplace(path.substr(0, end), modules_.size());
      if (added) modules_.emplace_back(known->first, Account());
      entry->second.push_back(known->second);
    }
    return entry->second;
  }

  const Trace& trace_;
  std::vector<Category> categories_;
  std::vector<std::pair<SiteId, Account>> ops_;
  std::vector<std::pair<std::string, Account>> modules_;
  Account update_;
  std::unordered_map<std::string, std::size_t> indices_;
  std::unordered_map<TextId, std::vector<std::size_t>> lineages_;
  std::unordered_map<AllocationId, std::size_t> makers_;
  std::unordered_set<AllocationId> used_;
  std::vector<std::pair<std::string, Bytes>> order_;
};

}  // namespace

Estimates estimate(const Trace& trace, std::optional<std::size_t> step) {
  const Timeline timeline(trace);
  const std::vector<std::int64_t>& bounds = timeline.step_bounds();
  const std::size_t chosen = step.value_or(bounds.size() - 1);
  if (chosen == 0 || chosen >= bounds.size()) {
    throw BadInput("there is no such step: the trace has " + std::to_string(bounds.size() - 1) +
                   " whole ones");
  }
  Ledger ledger(trace);
  auto op = static_cast<std::size_t>(timeline.kernel_at(bounds[chosen - 1]));
  for (auto event = static_cast<std::size_t>(bounds[chosen - 1]);
       std::cmp_less(event, bounds[chosen]); ++event) {
    for (; op < trace.ops.size() && trace.ops[op].event <= event; ++op) ledger.run(op);
    ledger.note(trace.events[event]);
  }
  return ledger.close();
}

}  // namespace memplan::planner
