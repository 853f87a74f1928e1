#include "planner/single_gpu/search.h"
#include "planner/single_gpu/traffic.h"
#include "python/bindings/profile.h"
#include "python/bindings/survey.h"

namespace memplan::bindings {
namespace {

using namespace py::literals;
using namespace planner;

constexpr std::array kUpdaters{"gpu", "cpu", "cpu_overlapped"};

class Planner {
 public:
  Planner(const Trace& trace, const py::object& survey, const py::object& gpu, bool exact)
      : survey_(from_attributes<Survey>(survey)),
        gpu_(to_profile(gpu)),
        search_(trace, survey_, gpu_, exact) {}

  py::object fastest(Bytes budget, Bytes host_budget, int effort) const {
    const auto solution = search_.fastest(budget, host_budget, effort);
    return solution ? py::object(describe(*solution)) : py::none();
  }
  py::dict leanest(Bytes host_budget) const { return describe(search_.leanest(host_budget)); }
  py::dict untouched() const { return describe(search_.untouched()); }
  bool leaves_gradients_alone() const { return search_.habits().leaves_gradients_alone; }

 private:
  py::dict describe(const Solution& solution) const {
    py::list sections;
    for (const auto& [name, o] : solution.sections) {
      sections.append(py::dict(
          "module"_a = name, "recompute"_a = o.recompute, "offload"_a = o.offload,
          "recomputed_bytes"_a = o.recomputed_bytes, "offloaded_bytes"_a = o.offloaded_bytes,
          "recompute_seconds"_a = o.recompute_seconds, "stall_seconds"_a = o.stall_seconds));
    }
    py::list chunks;
    for (std::size_t i = 0; const ChunkOption& o : solution.chunks) {
      const Chunk& chunk = solution.packing->chunks[i++];
      py::list names;
      for (const std::size_t index : chunk.parameters) names.append(survey_.parameters[index].name);
      chunks.append(py::dict("parameters"_a = names, "weights_on_host"_a = o.weights_on_host,
                             "gradients_on_host"_a = o.gradients_on_host,
                             "state_on_host"_a = o.state_on_host,
                             "update"_a = kUpdaters.at(static_cast<std::size_t>(o.updater)),
                             "weight_bytes"_a = chunk.pageable, "gradient_bytes"_a = chunk.trained,
                             "state_bytes"_a = chunk.state));
    }
    const StateMode mode = solution.mode.value_or(StateMode{});
    return py::dict("sections"_a = sections, "chunks"_a = chunks,
                    "chunk_bytes"_a = solution.packing->chunk_bytes,
                    "in_backward"_a = mode.in_backward, "slots"_a = mode.slots,
                    "prefetch"_a = prefetch_distance(static_cast<std::size_t>(mode.slots)),
                    "fused"_a = mode.fused && !survey_.is_fused, "peak"_a = solution.peak,
                    "host_bytes"_a = solution.host_bytes, "seconds"_a = solution.seconds,
                    "waits_for_host"_a = solution.waits_for_host,
                    "may_wait_for_host"_a = solution.may_wait_for_host,
                    "seconds_with_state_alone"_a = solution.seconds_with_state_alone);
  }

  Survey survey_;
  GpuProfile gpu_;
  Search search_;
};

double seconds_with_keys(const Trace& trace, const py::object& survey, const py::object& gpu,
                         const std::map<std::string, std::pair<Keys, Keys>>& sections) {
  std::map<std::string, SectionChoice> choices;
  for (const auto& [name, keys] : sections) choices[name] = {keys.first, keys.second};
  return seconds_with(trace, from_attributes<Survey>(survey), to_profile(gpu), choices);
}

using PlainLoad = std::pair<std::array<double, kPeriods * kLanes>, std::vector<double>>;

// Runs the search by itself, so that tests can compare it with an exact solver.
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
      .def(py::init<const Trace&, const py::object&, const py::object&, bool>(), "trace"_a,
           "survey"_a, "gpu"_a, "exact"_a, py::keep_alive<1, 2>())
      .def("fastest", &Planner::fastest, "budget"_a, "host_budget"_a,
           "effort"_a = kDefaultMovesPerGroup)
      .def("leanest", &Planner::leanest)
      .def("untouched", &Planner::untouched)
      .def_property_readonly("leaves_gradients_alone", &Planner::leaves_gradients_alone);
  module.def("choose", choose);
  module.def("seconds_with", seconds_with_keys);
  module.def("step_seconds", [](const Trace& trace, const py::object& gpu) {
    return Timeline(trace, host_slowness(to_profile(gpu))).step_seconds();
  });
}

}  // namespace memplan::bindings
