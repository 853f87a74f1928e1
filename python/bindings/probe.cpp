#include "ops/probe/probe.h"

#include <c10/util/ScopeExit.h>

#include "ops/notation.h"
#include "python/bindings/profile.h"
#include "python/bindings/topics.h"
#include "tracer/stand_ins.h"
#include "tracer/tracer.h"

namespace memplan::bindings {

void bind_probe(py::module_& module) {
  // The footprint that the rules give, and whether it is an estimate.
  module.def("model", [](const std::string& text, const py::object& gpu) {
    const OpCall call = parse_op_call(text);
    const auto dtype = c10::get_default_dtype();
    const auto restore = c10::make_scope_exit([&] { c10::set_default_dtype(dtype); });
    c10::set_default_dtype(c10::scalarTypeToTypeMeta(to_scalar_type(call.flags.default_dtype)));
    const OpCost cost = tracer::model_call(
        call, make_target(to_profile(gpu), tracer::torch_version(), process_environment));
    return std::pair(to_text(cost.steady), cost.provenance == Provenance::kEstimated);
  });
  module.def("measure", [](const std::string& call, const std::string& device, int major) {
    GpuProfile gpu;
    gpu.major = major;
    const Target target = make_target(gpu, tracer::torch_version(), process_environment);
    const Measurement measured =
        measure(parse_op_call(call), c10::Device(device), target.workspaces);
    return std::tuple(to_text(measured.first), to_text(measured.steady), measured.seconds);
  });
}

}  // namespace memplan::bindings
