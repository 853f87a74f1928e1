// The identities of values, for the proof of a plan.
#include "tracer/identities.h"

#include "python/bindings/tensors.h"
#include "python/bindings/topics.h"
#include "tracer/device_memory.h"

namespace memplan::bindings {
namespace {

// Two columns, of identities and of sites.
std::pair<std::vector<Identity>, std::vector<SiteId>> columns_of(
    const std::vector<tracer::Sighting>& sightings) {
  std::pair<std::vector<Identity>, std::vector<SiteId>> columns;
  for (const auto& [identity, site] : sightings) {
    columns.first.push_back(identity);
    columns.second.push_back(site);
  }
  return columns;
}

}  // namespace

void bind_identities(py::module_& module) {
  module.def("start_identities", tracer::start_identities);
  module.def("pause_identities", tracer::pause_identities, py::arg("paused"));
  module.def("set_off_device", tracer::set_off_device, py::arg("off_device"));
  module.def("identity_log", [] {
    const tracer::IdentityLog log = tracer::identity_log();
    return std::pair(columns_of(log.made), columns_of(log.read));
  });
  module.def(
      "identity_of", [](std::uintptr_t tensor) { return tracer::identity_of(tensor_at(tensor)); },
      py::arg("tensor"));
  module.def(
      "declare_identity",
      [](std::uintptr_t tensor, Identity identity) {
        tracer::declare_identity(tensor_at(tensor), identity);
      },
      py::arg("tensor"), py::arg("identity"));
  module.def(
      "move_identity",
      [](std::uintptr_t to, std::uintptr_t source) {
        tracer::move_identity(tensor_at(to), tensor_at(source));
      },
      py::arg("to"), py::arg("source"));
}

}  // namespace memplan::bindings
