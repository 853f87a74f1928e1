#include "memory/prediction.h"

#include "python/bindings/topics.h"

namespace memplan::bindings {
namespace {

using namespace py::literals;

py::dict describe_peaks(const MemoryStats& stats) {
  return py::dict("allocated"_a = stats.allocated.peak, "reserved"_a = stats.reserved.peak,
                  "requested"_a = stats.requested.peak, "retries"_a = stats.retries);
}

py::dict describe_moment(const Trace& trace, std::size_t event) {
  const SiteId site = event < trace.events.size() ? trace.events[event].site : 0;
  return py::dict("step"_a = step_of(trace, event), "site"_a = site);
}

py::list describe_largest(const Trace& trace, const Breakdown& peak) {
  py::list rows;
  for (const LiveBlock& block : peak.largest) {
    const Allocation& allocation = trace.allocations[block.allocation];
    rows.append(py::dict("bytes"_a = block.size, "category"_a = category_name(block.category),
                         "shape"_a = trace.texts[allocation.shape],
                         "name"_a = trace.texts[allocation.name], "site"_a = allocation.site));
  }
  return rows;
}

py::dict describe(const Trace& trace, const Prediction& prediction) {
  py::dict categories;
  for (std::size_t i = 0; i < kCategoryCount; ++i) {
    categories[py::str(category_name(static_cast<Category>(i)))] = prediction.peak.bytes.at(i);
  }
  py::object failure = py::none();
  if (const auto& failed = prediction.failure) {
    failure = py::dict("moment"_a = describe_moment(trace, failed->event),
                       "requested"_a = failed->requested, "tried_to_allocate"_a = failed->growth,
                       "allocated"_a = failed->allocated, "reserved"_a = failed->reserved);
  }
  py::object growth = py::none();
  if (const auto& grew = prediction.growth) {
    growth = py::dict("bytes_per_step"_a = grew->bytes_per_step, "site"_a = grew->site);
  }
  return py::dict(
      "verdict"_a = verdict_name(prediction.verdict), "limit"_a = prediction.limit,
      "peaks"_a = describe_peaks(prediction.stats),
      "whole_run"_a = describe_peaks(prediction.whole_run), "failure"_a = failure,
      "workspaces_declined"_a = prediction.workspaces_declined,
      "peak_pinned"_a = prediction.peak_pinned,
      "peak"_a = describe_moment(trace, prediction.peak.event), "categories"_a = categories,
      "largest"_a = describe_largest(trace, prediction.peak), "growth"_a = growth,
      "needed"_a = prediction.needed, "steps"_a = step_of(trace, trace.events.size()) - 1);
}

}  // namespace

void bind_prediction(py::module_& module) {
  module.def("check_allocator", [](const std::string& settings) {
    make_allocator(parse_allocator_config(settings, {}), {});
  });
  module.def(
      "predict",
      [](const Trace& trace, const std::string& allocator, Bytes total, Bytes context,
         Bytes context_margin, std::optional<Bytes> budget) {
        const Prediction prediction = [&] {
          const py::gil_scoped_release release;
          return predict(trace, parse_allocator_config(allocator, trace.torch),
                         {total, context, context_margin, budget.value_or(kUnlimited)});
        }();
        return describe(trace, prediction);
      },
      "trace"_a, "allocator"_a, "total"_a, "context"_a, "context_margin"_a, "budget"_a);
}

}  // namespace memplan::bindings
