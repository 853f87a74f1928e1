// What compiled graphs and CUDA graphs need from the virtual device.
#include "python/bindings/tensors.h"
#include "python/bindings/topics.h"
#include "tracer/attention_choice.h"
#include "tracer/attribution.h"
#include "tracer/device_memory.h"

namespace memplan::bindings {

void bind_compiled_code(py::module_& module) {
  using tracer::recorder;
  // The site from which a compiled graph is called, and that site's module.
  module.def("enter_graph", [] {
    const SiteId site = tracer::enter_op(recorder().intern("compiled graph"));
    const TextId name = recorder().site(site).module;
    return std::pair(site, recorder().read([&](const Trace& trace) { return trace.texts[name]; }));
  });
  module.def("set_origin", [](SiteId graph, const std::string& op, const std::string& name,
                              const std::string& line, const std::string& library_line) {
    Site site = recorder().site(graph);
    site.op = recorder().intern(op);
    if (!name.empty()) site.module = recorder().intern(name);
    if (!line.empty()) site.user_line = recorder().intern(line);
    if (!line.empty() || !library_line.empty()) site.library_line = recorder().intern(library_line);
    tracer::exchange_origin(site);
  });
  module.def("clear_origin", [] { tracer::exchange_origin(std::nullopt); });
  module.def("read_symbols_within", [](py::object scope) {
    tracer::read_symbols_within([scope = std::move(scope)](const std::function<void()>& read) {
      const py::gil_scoped_acquire_simple gil;
      scope(py::cpp_function([&read] { read(); }));
    });
  });
  module.def("capture_into", tracer::capture_into);
  module.def("point_at", [](std::uintptr_t storage, std::uintptr_t address) {
    tracer::point_at(storage_at(storage), address);
  });
  module.def("release_block",
             [](std::uintptr_t storage) { tracer::release_block(storage_at(storage)); });
  module.def("claim_block",
             [](std::uintptr_t storage) { tracer::claim_block(storage_at(storage)); });
}

}  // namespace memplan::bindings
