#include "tracer/live_log.h"

#include <pybind11/functional.h>

#include "core/trace_file.h"
#include "python/bindings/topics.h"
#include "tracer/recorder.h"

namespace memplan::bindings {
namespace {

using tracer::LiveLog;

void label_live(LiveLog& log, const std::string& category,
                const std::vector<std::pair<Address, std::string>>& blocks) {
  for (const auto& [address, name] : blocks) log.label(address, category_named(category), name);
}

// The op, the module and the phase.
std::tuple<std::string, std::string, std::string> describe_live_site(SiteId id) {
  return tracer::recorder().read([&](const Trace& trace) {
    const Site& site = trace.sites.at(id);
    return std::tuple(trace.texts[site.op], trace.texts[site.module],
                      std::string(phase_name(site.phase)));
  });
}

}  // namespace

void bind_live_log(py::module_& module) {
  py::class_<LiveLog>(module, "LiveLog")
      .def(py::init([](const std::string& device,
                       const std::vector<std::pair<Address, Bytes>>& blocks, Bytes reserved,
                       LiveLog::Listener listener, bool hears_every_op) {
        return std::make_unique<LiveLog>(c10::Device(device), blocks, reserved, std::move(listener),
                                         hears_every_op);
      }))
      .def("stop", &LiveLog::stop)
      .def("label", label_live)
      .def("end_step", &LiveLog::end_step)
      .def("note_fatal_failure", &LiveLog::note_fatal_failure)
      .def("allocated", &LiveLog::allocated)
      .def(
          "peaks",
          [](const LiveLog& log) { return std::pair(log.peaks().allocated, log.peaks().reserved); })
      .def("snapshot", [](const LiveLog& log, std::string gpu) {
        return py::bytes(encode_trace(log.snapshot(std::move(gpu))));
      });
  module.def("describe_site", describe_live_site);
}

}  // namespace memplan::bindings
