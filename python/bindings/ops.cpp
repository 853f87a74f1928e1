#include "ops/footprint_model.h"
#include "ops/notation.h"
#include "python/bindings/topics.h"

namespace memplan::bindings {
namespace {

// What the rules give for a call, with the recorded results standing in for PyTorch's shapes.
std::pair<std::string, bool> model_recorded(const std::string& call, const std::string& recorded,
                                            const GpuProfile& gpu, std::pair<int, int> torch) {
  const Target target = make_target(gpu, {torch.first, torch.second}, process_environment);
  const OpCost cost = model_cost(
      parse_op_call(call), target, [&] { return unplaced(parse_footprint(recorded).results); },
      false);
  return {to_text(cost.steady), cost.provenance == Provenance::kEstimated};
}

}  // namespace

void bind_ops(py::module_& module) {
  py::class_<GpuProfile>(module, "GpuProfile")
      .def_readonly("name", &GpuProfile::name)
      .def_readonly("device_name", &GpuProfile::device_name)
      .def_readonly("major", &GpuProfile::major)
      .def_readonly("minor", &GpuProfile::minor)
      .def_readonly("multiprocessors", &GpuProfile::multiprocessors)
      .def_readonly("threads_per_multiprocessor", &GpuProfile::threads_per_multiprocessor)
      .def_readonly("total_memory", &GpuProfile::total_memory)
      .def_readonly("context", &GpuProfile::context)
      .def_readonly("context_margin", &GpuProfile::context_margin)
      .def_readonly("measured", &GpuProfile::measured);
  module.def("find_gpu", find_gpu);
  module.def("known_gpus", [] { return std::vector(known_gpus().begin(), known_gpus().end()); });
  module.def("check_call", [](const std::string& text) { parse_op_call(text); });
  module.def("check_footprint", [](const std::string& text) { parse_footprint(text); });
  module.def("model_recorded", model_recorded);
}

}  // namespace memplan::bindings
