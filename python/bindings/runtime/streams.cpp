#include <bit>

#include "python/bindings/runtime/objects.h"

namespace memplan::bindings {
namespace {

using namespace py::literals;

thread_local std::vector<rt::Stream> entered;

// Takes its own reference first, since another thread may free the object meanwhile.
template <class T>
void synchronize(const Freeable<T>& object) {
  const T held = object.get();  // NOLINT(performance-unnecessary-copy-initialization)
  const py::gil_scoped_release release;
  held.synchronize();
}

template <class T>
std::uintptr_t pointer(const Freeable<T>& object) {
  return std::bit_cast<std::uintptr_t>(object.get().handle());
}

}  // namespace

rt::Stream current_stream(rt::Device& device) {
  const auto found = std::find_if(entered.rbegin(), entered.rend(), [&](const rt::Stream& stream) {
    return &stream.device() == &device;
  });
  return found == entered.rend() ? rt::Stream::view(device) : *found;
}

void bind_streams(py::module_& module) {
  py::class_<PyEvent> event(module, "Event");
  py::class_<PyStream>(module, "Stream")
      .def(py::init([](const py::object& device) {
             return PyStream{rt::Stream(Place::from(device).device())};
           }),
           "device"_a = "cuda")
      .def_static(
          "view",
          [](std::uintptr_t ptr, const py::object& device) {
            return PyStream{
                rt::Stream::view(Place::from(device).device(), std::bit_cast<void*>(ptr))};
          },
          "ptr"_a, "device"_a = "cuda")
      .def_property_readonly("ptr", pointer<rt::Stream>)
      .def_property_readonly("device",
                             [](const PyStream& s) { return Place::of(s.get().device()); })
      .def("synchronize", synchronize<rt::Stream>)
      .def("record", [](const PyStream& s) { return PyEvent{s.get().mark()}; })
      .def("wait",
           [](const PyStream& s, const PyEvent& e) {
             if (&s.get().device() != &e.get().device() &&
                 std::min(s.get().device().ordinal(), e.get().device().ordinal()) < 0) {
               throw BadInput("a GPU and the emulated device cannot wait for each other");
             }
             s.get().wait(e.get());
           })
      .def("_delay",
           [](const PyStream& s, std::int64_t microseconds) {
             s.get().device().delay(s.get().handle(), std::chrono::microseconds(microseconds));
           })
      .def("free", [](PyStream& s) { s.held.reset(); })
      .def("__cuda_stream__", [](const PyStream& s) { return std::pair(0, pointer(s)); })
      .def("__enter__",
           [](const py::object& self) {
             entered.push_back(self.cast<const PyStream&>().get());
             return self;
           })
      .def("__exit__", [](const PyStream& /*self*/, const py::args& /*error*/) {
        if (!entered.empty()) entered.pop_back();
      });

  event
      .def(py::init([](const py::object& device) {
             return PyEvent{rt::Event(Place::from(device).device())};
           }),
           "device"_a = "cuda")
      .def_property_readonly("ptr", pointer<rt::Event>)
      .def(
          "record",
          [](const PyEvent& e, const PyStream* stream) {
            rt::Device& device = e.get().device();
            const rt::Stream on = stream != nullptr ? stream->get() : current_stream(device);
            if (&on.device() != &device) throw BadInput("the stream is of another device");
            e.get().record(on);
          },
          "stream"_a = py::none())
      .def("query", [](const PyEvent& e) { return e.get().is_done(); })
      .def("synchronize", synchronize<rt::Event>)
      .def("free", [](PyEvent& e) { e.held.reset(); })
      .def("__enter__", [](const py::object& self) { return self; })
      .def("__exit__", [](PyEvent& e, const py::args& /*error*/) { e.held.reset(); });
}

}  // namespace memplan::bindings
