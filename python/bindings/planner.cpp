#include "planner/search.h"
#include "python/bindings/profile.h"
#include "python/bindings/rows.h"

namespace memplan::bindings {
namespace {

using namespace py::literals;
using namespace planner;

constexpr std::array kUpdaters{"gpu", "cpu", "cpu_overlapped"};

Survey read_survey(const py::dict& source) {
  Survey survey;
  py::list ops;
  py::list values;
  for (const py::handle row : source["runs"]) {
    SegmentRun& run = survey.runs.emplace_back();
    unpack(row, run.name, run.begin, run.end, run.backward_begin, run.is_last, ops, values);
    for (const py::handle each : ops) {
      SurveyOp& op = run.ops.emplace_back();
      unpack(each, op.key, op.inputs, op.target, op.recomputable, op.first_kernel, op.end_kernel);
    }
    for (const py::handle each : values) {
      SurveyValue& v = run.values.emplace_back();
      unpack(each, v.key, v.allocation, v.producer, v.saved, v.escapes, v.overwritten,
             v.unpacked_at);
    }
  }
  for (const py::handle row : source["parameters"]) {
    SurveyParameter& p = survey.parameters.emplace_back();
    unpack(row, p.name, p.model, p.allocation, p.bytes, p.elements, p.pageable, p.state,
           p.gradients);
  }
  unpack(source["optimizers"], survey.updates_separately, survey.steady_schedule, survey.can_fuse,
         survey.is_fused);
  return survey;
}

class Planner {
 public:
  Planner(const Trace& trace, const py::dict& survey, const py::object& gpu, bool exact)
      : survey_(read_survey(survey)), gpu_(to_profile(gpu)), search_(trace, survey_, gpu_, exact) {}

  py::object fastest(Bytes budget, Bytes host_budget, int effort) const {
    const auto solution = search_.fastest(budget, host_budget, effort);
    return solution ? py::object(describe(*solution)) : py::none();
  }
  py::dict leanest(Bytes host_budget) const { return describe(search_.leanest(host_budget)); }
  py::dict untouched() const { return describe(search_.untouched()); }
  bool leaves_gradients_alone() const { return search_.habits().leaves_gradients_alone; }

 private:
  py::dict describe(const Solution& solution) const {
    py::list segments;
    for (const auto& [name, o] : solution.segments) {
      segments.append(py::dict(
          "module"_a = name, "recompute"_a = o.recompute, "offload"_a = o.offload,
          "recomputed_bytes"_a = o.recomputed_bytes, "offloaded_bytes"_a = o.offloaded_bytes,
          "recompute_seconds"_a = o.recompute_seconds, "stall_seconds"_a = o.stall_seconds));
    }
    py::list chunks;
    for (std::size_t i = 0; const ChunkOption& o : solution.chunks) {
      const Chunk& chunk = search_.packing().chunks[i++];
      py::list names;
      for (const std::size_t index : chunk.parameters) names.append(survey_.parameters[index].name);
      chunks.append(py::dict("parameters"_a = names, "weights"_a = o.weights_on_host,
                             "gradients"_a = o.gradients_on_host, "state"_a = o.state_on_host,
                             "update"_a = kUpdaters.at(static_cast<std::size_t>(o.updater)),
                             "weight_bytes"_a = chunk.pageable, "gradient_bytes"_a = chunk.trained,
                             "state_bytes"_a = chunk.state));
    }
    const StateMode mode = solution.mode.value_or(StateMode{});
    return py::dict("segments"_a = segments, "chunks"_a = chunks,
                    "chunk_bytes"_a = search_.packing().chunk_bytes,
                    "in_backward"_a = mode.in_backward, "slots"_a = mode.slots,
                    "fused"_a = mode.fused && !survey_.is_fused, "peak"_a = solution.peak,
                    "host_bytes"_a = solution.host_bytes, "seconds"_a = solution.seconds,
                    "waits_for_host"_a = solution.waits_for_host,
                    "seconds_with_state_alone"_a = solution.seconds_with_state_alone);
  }

  Survey survey_;
  GpuProfile gpu_;
  Search search_;
};

using PlainLoad = std::pair<std::array<double, kStages * kLanes>, std::vector<double>>;

// The search alone, for holding it against an exact solver.
std::optional<Picks> choose(const PlainLoad& fixed,
                            const std::vector<std::vector<PlainLoad>>& groups,
                            std::vector<double> capacities) {
  Choices choices{{fixed.first, fixed.second}, {}, std::move(capacities)};
  for (const auto& group : groups) {
    std::vector<Load>& options = choices.groups.emplace_back();
    for (const auto& [seconds, bytes] : group) options.push_back({seconds, bytes});
  }
  return fastest(choices);
}

}  // namespace

void bind_planner(py::module_& module) {
  py::class_<Planner>(module, "Planner")
      .def(py::init<const Trace&, const py::dict&, const py::object&, bool>(),
           py::keep_alive<1, 2>())
      .def("fastest", &Planner::fastest, "budget"_a, "host_budget"_a, "effort"_a = 3000)
      .def("leanest", &Planner::leanest)
      .def("untouched", &Planner::untouched)
      .def_property_readonly("leaves_gradients_alone", &Planner::leaves_gradients_alone);
  module.def("choose", choose);
  module.def("seconds_per_step", [](const Trace& trace, const py::object& gpu) {
    return Timeline(trace, host_slowness(to_profile(gpu))).seconds_per_step();
  });
}

}  // namespace memplan::bindings
