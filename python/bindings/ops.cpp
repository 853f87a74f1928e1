#include "ops/gpu_profile.h"
#include "ops/notation.h"
#include "python/bindings/topics.h"

namespace memplan::bindings {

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
  module.def("check_call", [](const std::string& text) { parse_op_call(text); });
  module.def("check_footprint", [](const std::string& text) { parse_footprint(text); });
}

}  // namespace memplan::bindings
