#include <bit>

#include "python/bindings/runtime/objects.h"

namespace memplan::bindings {
namespace {

using namespace py::literals;

py::object to_numpy(const py::object& self) {
  const rt::Array& array = self.cast<const DeviceView&>().array;
  const TypeFacts& facts = facts_of(array.type());
  if (facts.typestr == nullptr) {
    throw BadInput(std::string("NumPy has no ") + facts.name + ": use copy_to with a torch tensor");
  }
  py::object result = py::module_::import("numpy").attr("empty")(array.shape(), facts.typestr);
  transfer(result, self, nullptr);
  return result;
}

DeviceArray make_array(const py::handle& shape, const py::handle& dtype, const py::object& where) {
  const Place place = Place::from(where);
  rt::Device& device = place.device();
  return {{{device, shape_from(shape), element_type_from(dtype),
            [&device, kind = place.kind()](Bytes bytes) {
              if (kind == rt::MemoryKind::kCpu) return rt::allocate_cpu(bytes);
              return (kind == rt::MemoryKind::kGpu ? rt::allocate_gpu : rt::allocate_pinned)(device,
                                                                                             bytes);
            }}}};
}

DeviceView make_view(std::uintptr_t ptr, const py::handle& sizes, const py::handle& dtype,
                     const py::object& where) {
  const Place place = Place::from(where);
  const rt::Shape shape = shape_from(sizes);
  const rt::ElementType type = element_type_from(dtype);
  const Bytes bytes = rt::bytes_of(shape, type);
  if (ptr == 0 && bytes > 0)
    throw BadInput("a view that has elements needs a pointer other than 0");
  return {{place.device(), shape, type,
           rt::fixed_memory(place.kind(), std::bit_cast<std::byte*>(ptr), bytes, {})}};
}

std::string describe(const py::object& self) {
  const rt::Array& array = self.cast<const DeviceView&>().array;
  const py::object name = py::type::of(self).attr("__name__");
  if (array.is_freed()) return py::str("{}(freed)").format(name);
  return py::str("{}(shape={}, dtype={}, device={})")
      .format(name, self.attr("shape"), facts_of(array.type()).name, Place::of(array).name());
}

}  // namespace

void transfer(const py::handle& to, const py::handle& from, const PyStream* stream) {
  DeviceView target = view_of(to, stream);
  DeviceView source = view_of(from, stream);
  if (target.read_only) throw BadInput("the destination is read-only");
  // Reinterpret the source if the types differ only in that one is a pointer type, which foreign
  // arrays lack, or if either side is raw bytes.
  const auto is_raw = [](const DeviceView& v) { return v.array.type().dtype == DType::kU8; };
  rt::Array& read = source.array;
  const rt::ElementType type = target.array.type();
  if (read.type() != type &&
      (read.type().dtype == type.dtype || is_raw(source) || is_raw(target)) &&
      read.nbytes() % item_bytes(type.dtype) == 0) {
    read = rt::Array(read.device(), {read.nbytes() / item_bytes(type.dtype)}, type, read.memory());
  }
  const auto rank = [](const rt::Array& a) {
    return std::pair(a.device().ordinal() >= 0, a.kind() == rt::MemoryKind::kGpu);
  };
  rt::Device& device = (rank(read) > rank(target.array) ? read : target.array).device();
  const rt::Stream on = stream != nullptr ? stream->get() : current_stream(device);
  {
    const py::gil_scoped_release release;
    target.array.copy_from(read, on);
    if (stream == nullptr) on.synchronize();
  }
  if (stream == nullptr) return;
  if (!py::isinstance<DeviceView>(to)) keep_until_done(std::move(target));
  if (!py::isinstance<DeviceView>(from)) keep_until_done(std::move(source));
}

void bind_arrays(py::module_& module) {
  py::class_<DeviceView> view(module, "DeviceView");
  view.def(py::init(&make_view), "ptr"_a, "shape"_a, "dtype"_a, "device"_a = "cuda")
      .def_property_readonly(
          "ptr", [](const DeviceView& v) { return std::bit_cast<std::uintptr_t>(v.array.data()); })
      .def_property_readonly(
          "shape", [](const DeviceView& v) { return py::tuple(py::cast(v.array.shape())); })
      .def_property_readonly("dtype", [](const DeviceView& v) { return v.array.type(); })
      .def_property_readonly("device", [](const DeviceView& v) { return Place::of(v.array); })
      .def_property_readonly("nbytes", [](const DeviceView& v) { return v.array.nbytes(); })
      .def(
          "copy_from",
          [](const py::object& self, const py::object& source, const PyStream* stream) {
            transfer(self, source, stream);
            return self;
          },
          "source"_a, "stream"_a = py::none())
      .def(
          "copy_to",
          [](const py::object& self, const py::object& target, const PyStream* stream) {
            transfer(target, self, stream);
            return target;
          },
          "target"_a, "stream"_a = py::none())
      .def("numpy", to_numpy)
      .def("cast",
           [](const py::object& self, const py::handle& dtype) {
             self.cast<const DeviceView&>().array.expect(element_type_from(dtype));
             return self;
           })
      .def("record_stream",
           [](const DeviceView& v, const PyStream& s) { v.array.memory()->uses().add(s.get()); })
      .def("__repr__", describe);
  bind_exchange(module, view);

  py::class_<DeviceArray, DeviceView>(module, "DeviceArray")
      .def(py::init(&make_array), "shape"_a = py::tuple(), "dtype"_a = "float32",
           "device"_a = "cuda")
      .def_static(
          "raw",
          [](const py::handle& shape, const py::object& device) {
            return make_array(shape, py::str("uint8"), device);
          },
          "shape"_a = py::tuple(), "device"_a = "cuda")
      .def_property_readonly("allocated_nbytes",
                             [](const DeviceArray& a) { return a.array.allocated_nbytes(); })
      .def("resize",
           [](const py::object& self, const py::handle& shape) {
             self.cast<DeviceArray&>().array.resize(shape_from(shape));
             return self;
           })
      .def("view",
           [](const DeviceArray& a) {
             return DeviceView{
                 {a.array.device(), a.array.shape(), a.array.type(), a.array.memory()}};
           })
      .def("free", [](DeviceArray& a) { a.array.free(); })
      .def("__enter__", [](const py::object& self) { return self; })
      .def("__exit__", [](DeviceArray& a, const py::args& /*error*/) { a.array.free(); });
}

}  // namespace memplan::bindings
