// The allocator models, step by step, for checking them against recordings of the real ones.
#include "memory/allocator.h"

#include "memory/pinned_allocator.h"
#include "memory/stream_ordered_allocator.h"
#include "python/bindings/topics.h"

namespace memplan::bindings {

void bind_allocator(py::module_& module) {
  py::class_<Allocator>(module, "Allocator")
      .def(py::init([](const std::string& settings, std::pair<int, int> torch,
                       std::deque<std::pair<Address, Bytes>> segments) {
        return make_allocator(parse_allocator_config(settings, {torch.first, torch.second}),
                              {.recorded = std::move(segments)});
      }))
      .def(
          "allocate",
          [](Allocator& a, Bytes bytes, StreamId stream,
             std::tuple<std::uint32_t, bool, bool> pool) {
            return a.allocate(bytes, stream, std::make_from_tuple<PrivatePool>(pool));
          },
          py::arg("size"), py::arg("stream"), py::arg("pool") = std::tuple(0, false, false))
      .def("free", &Allocator::free)
      .def("record_stream", &Allocator::record_stream)
      .def("synchronize", &Allocator::synchronize)
      .def("empty_cache", &Allocator::empty_cache)
      .def("release_pool", &Allocator::release_pool)
      .def("set_cap", &Allocator::set_cap)
      .def("address", &Allocator::address)
      .def("current", [](const Allocator& a) {
        return std::pair(a.stats().allocated.current, a.stats().reserved.current);
      });
  py::class_<StreamOrderedAllocator, Allocator>(module, "StreamOrderedAllocator")
      .def(py::init<Bytes, std::int64_t>())
      .def("set_release_threshold", &StreamOrderedAllocator::set_release_threshold)
      .def("trim_to", &StreamOrderedAllocator::trim_to);
  py::class_<PinnedAllocator>(module, "PinnedAllocator")
      .def(py::init([] { return PinnedAllocator({}); }))
      .def("allocate", &PinnedAllocator::allocate)
      .def("free", &PinnedAllocator::free)
      .def("reserved", [](const PinnedAllocator& a) { return a.reserved().current; });
}

}  // namespace memplan::bindings
