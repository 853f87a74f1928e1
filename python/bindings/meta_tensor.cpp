#include "meta_tensor/meta_tensor.h"

#include "python/bindings/lookup.h"
#include "python/bindings/profile.h"
#include "python/bindings/topics.h"

namespace memplan::bindings {

void bind_meta_tensor(py::module_& module) {
  module.def("configure_meta_tensors", [](const py::object& gpu, py::function find) {
    MetaTensor::configure(to_profile(gpu), lookup_through(std::move(find)));
  });
  module.def("in_meta_tensor_scope", [](const py::function& make) {
    const MetaTensorScope scope;
    return make();
  });
  module.def("meta_memory", MetaTensor::current_memory);
  module.def("meta_peak_memory", MetaTensor::current_peak_memory);
  module.def("reset_meta_peak_memory", MetaTensor::reset_peak_memory);
  module.def("meta_calls", MetaTensor::cached_calls);
}

}  // namespace memplan::bindings
