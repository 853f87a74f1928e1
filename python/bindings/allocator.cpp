// One allocator model, step by step, for checking it against recordings of the real one.
#include "memory/allocator.h"

#include "python/bindings/topics.h"

namespace memplan::bindings {

void bind_allocator(py::module_& module) {
  py::class_<Allocator>(module, "Allocator")
      .def(py::init(
          [](const std::string& settings, std::pair<int, int> torch, std::deque<Address> segments) {
            return make_allocator(parse_allocator_config(settings, {torch.first, torch.second}),
                                  {.recorded = std::move(segments)});
          }))
      .def("allocate", &Allocator::allocate)
      .def("free", &Allocator::free)
      .def("record_stream", &Allocator::record_stream)
      .def("empty_cache", &Allocator::empty_cache)
      .def("set_cap", &Allocator::set_cap)
      .def("address", &Allocator::address)
      .def("current",
           [](const Allocator& a) {
             return std::pair(a.stats().allocated.current, a.stats().reserved.current);
           })
      .def("peaks", [](const Allocator& a) {
        return std::pair(a.stats().allocated.peak, a.stats().reserved.peak);
      });
}

}  // namespace memplan::bindings
