#include "ops/probe/probe.h"

#include "ops/notation.h"
#include "python/bindings/topics.h"
#include "tracer/tracer.h"

namespace memplan::bindings {

void bind_probe(py::module_& module) {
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
