#include "ops/notation.h"
#include "python/bindings/profile.h"
#include "python/bindings/topics.h"

namespace memplan::bindings {

void bind_ops(py::module_& module) {
  module.def("known_gpus", [] {
    py::list gpus;
    for (const GpuProfile& gpu : known_gpus()) gpus.append(to_builtins(gpu));
    return gpus;
  });
  // The index of the profile that `name` means.
  module.def("find_gpu", [](const std::string& name, const std::vector<py::object>& among) {
    std::vector<GpuProfile> gpus(among.size());
    std::ranges::transform(among, gpus.begin(), to_profile);
    return &find_gpu(name, gpus) - gpus.data();
  });
  module.def("check_call", [](const std::string& text) { parse_op_call(text); });
  module.def("check_footprint", [](const std::string& text) { parse_footprint(text); });
}

}  // namespace memplan::bindings
