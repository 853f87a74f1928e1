#include "tape/watch.h"

#include "python/bindings/owned.h"
#include "python/bindings/tensors.h"
#include "python/bindings/topics.h"

namespace memplan::bindings {

void bind_watch(py::module_& module) {
  using tape::Watch;
  py::class_<Watch>(module, "Watch")
      .def(py::init([](py::function on_use) {
             return std::make_unique<Watch>(
                 [on_use = shared(std::move(on_use))](std::int64_t token, const std::string& op,
                                                      bool writes) {
                   const py::gil_scoped_acquire gil;
                   (*on_use)(token, op, writes);
                 });
           }),
           py::arg("on_use"))
      .def(
          "add",
          [](Watch& watch, std::uintptr_t cdata, std::int64_t token, bool reads) {
            watch.add(tensor_at(cdata), token, reads);
          },
          py::arg("tensor"), py::arg("token"), py::arg("reads"))
      .def("clear", &Watch::clear)
      .def("arm", &Watch::arm)
      .def("close", &Watch::close);
}

}  // namespace memplan::bindings
