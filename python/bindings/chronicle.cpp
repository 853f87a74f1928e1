// A replay as tables of numbers, for pictures.
#include "memory/chronicle.h"

#include "python/bindings/scenario.h"

namespace memplan::bindings {
namespace {

using namespace py::literals;

// Rows of doubles, which both NumPy and JavaScript read with no copy.
class Table {
 public:
  void add(auto... cells) { (cells_.push_back(static_cast<double>(cells)), ...); }
  [[nodiscard]] py::bytes bytes() const {
    return {reinterpret_cast<const char*>(cells_.data()), cells_.size() * sizeof(double)};
  }

 private:
  std::vector<double> cells_;
};

py::dict describe_chronicle(const Trace& trace, const Scenario& scenario) {
  ReplayOptions options = scenario.options(trace);
  options.obey_script_cap = false;
  const Chronicle told = chronicle(trace, options);
  Table blocks;
  for (AllocationId id = 0; const auto& [begin, end, size, category] : told.lives) {
    const Allocation& allocation = trace.allocations[id++];
    if (size > 0)
      blocks.add(begin, end, size, category, allocation.site, allocation.shape, allocation.name);
  }
  Table ops;
  for (const Op& op : trace.ops) ops.add(op.event, op.site, op.nanoseconds);
  py::list sites;
  for (const Site& s : trace.sites)
    sites.append(py::make_tuple(phase_name(s.phase), s.op, s.module, s.user_line, s.library_line));
  py::list steps;
  for (std::size_t i = 0; i < trace.events.size(); ++i) {
    if (trace.events[i].kind == EventKind::kStepEnd) steps.append(i);
  }
  py::list categories;
  for (std::size_t i = 0; i < kCategoryCount; ++i)
    categories.append(category_name(static_cast<Category>(i)));
  return py::dict("events"_a = trace.events.size(), "blocks"_a = blocks.bytes(),
                  "ops"_a = ops.bytes(), "reserved"_a = told.reserved, "steps"_a = steps,
                  "sites"_a = sites, "texts"_a = trace.texts, "categories"_a = categories);
}

}  // namespace

void bind_chronicle(py::module_& module) { module.def("chronicle", describe_chronicle); }

}  // namespace memplan::bindings
