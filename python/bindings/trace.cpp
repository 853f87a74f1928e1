#include "core/repetition.h"
#include "core/trace_file.h"
#include "python/bindings/topics.h"

namespace memplan::bindings {
namespace {

py::dict describe_site(const Trace& trace, SiteId id) {
  const Site& site = trace.sites.at(id);
  return py::dict(py::arg("phase") = phase_name(site.phase), py::arg("op") = trace.texts[site.op],
                  py::arg("module") = trace.texts[site.module],
                  py::arg("line") = trace.texts[site.user_line],
                  py::arg("library_line") = trace.texts[site.library_line]);
}

// (+1 or -1, allocation, bytes, stream, site) for each allocation and free on the device.
py::list device_events(const Trace& trace) {
  py::list rows;
  for (const Event& event : trace.events) {
    if (event.kind != EventKind::kAlloc && event.kind != EventKind::kFree) continue;
    const Allocation& allocation = trace.allocations[event.allocation];
    if (allocation.pinned || allocation.bytes == 0) continue;
    rows.append(py::make_tuple(event.kind == EventKind::kAlloc ? 1 : -1, event.allocation,
                               allocation.bytes, allocation.stream, event.site));
  }
  return rows;
}

}  // namespace

void bind_trace(py::module_& module) {
  py::class_<Trace>(module, "Trace")
      .def_static("decode",
                  [](const py::bytes& data) { return decode_trace(std::string_view(data)); })
      .def("encode", [](const Trace& trace) { return py::bytes(encode_trace(trace)); })
      .def_readonly("gpu", &Trace::gpu)
      .def_readwrite("properties", &Trace::properties)
      .def_readwrite("assumptions", &Trace::assumptions)
      .def_property_readonly("op_counts",
                             [](const Trace& trace) {
                               return py::dict(py::arg("measured") = trace.op_counts.measured,
                                               py::arg("ruled") = trace.op_counts.ruled,
                                               py::arg("estimated") = trace.op_counts.estimated);
                             })
      .def("with_last_step_repeated", with_last_step_repeated)
      .def("site", describe_site)
      .def("device_events", device_events);
}

}  // namespace memplan::bindings
