// Devices and dtypes.
#include <pybind11/operators.h>

#include <charconv>

#include "python/bindings/runtime/objects.h"

namespace memplan::bindings {
namespace {

constexpr std::array kPlaceNames{"cuda", "emulated", "cpu", "pinned"};

constexpr auto kTypes = std::to_array<TypeFacts>({
    {{DType::kF32}, "float32", 2, "<f4"},
    {{DType::kF64}, "float64", 2, "<f8"},
    {{DType::kF16}, "float16", 2, "<f2"},
    {{DType::kBF16}, "bfloat16", 4, nullptr},
    {{DType::kI8}, "int8", 0, "|i1"},
    {{DType::kI16}, "int16", 0, "<i2"},
    {{DType::kI32}, "int32", 0, "<i4"},
    {{DType::kI64}, "int64", 0, "<i8"},
    {{DType::kU8}, "uint8", 1, "|u1"},
    {{DType::kU16}, "uint16", 1, "<u2"},
    {{DType::kU32}, "uint32", 1, "<u4"},
    {{DType::kU64}, "uint64", 1, "<u8"},
    {{DType::kBool}, "bool", 6, "|b1"},
    {{DType::kC64}, "complex64", 5, "<c8"},
    {{DType::kC128}, "complex128", 5, "<c16"},
    {{DType::kF8E4M3}, "float8_e4m3fn", 10, nullptr},
    {{DType::kF8E5M2}, "float8_e5m2", 12, nullptr},
    {{DType::kI64, true}, "pointer", 0, "<i8"},
});

std::optional<rt::ElementType> find_type(const py::handle& dtype) {
  if (py::isinstance<rt::ElementType>(dtype)) return dtype.cast<rt::ElementType>();
  std::string name = py::str(PyType_Check(dtype.ptr()) ? py::object(dtype.attr("__name__"))
                                                       : py::reinterpret_borrow<py::object>(dtype));
  if (name.starts_with("torch.")) name.erase(0, 6);
  for (const TypeFacts& facts : kTypes) {
    if (name == facts.name || (facts.typestr != nullptr && name == facts.typestr))
      return facts.type;
  }
  return std::nullopt;
}

}  // namespace

Place Place::of(const rt::Device& device) {
  return device.ordinal() < 0 ? Place{Type::kEmulated} : Place{Type::kCuda, device.ordinal()};
}

Place Place::of(const rt::Array& array) {
  if (array.kind() == rt::MemoryKind::kGpu) return of(array.device());
  const bool is_pinned = array.kind() != rt::MemoryKind::kCpu && array.device().ordinal() >= 0;
  return {is_pinned ? Type::kPinned : Type::kCpu};
}

Place Place::from(const py::object& name_or_place) {
  if (py::isinstance<Place>(name_or_place)) return name_or_place.cast<Place>();
  const std::string name = py::str(name_or_place);
  for (std::size_t i = 0; i < kPlaceNames.size(); ++i) {
    if (name == kPlaceNames.at(i)) return {static_cast<Type>(i)};
  }
  if (Place place; name.starts_with("cuda:")) {
    const char* end = name.data() + name.size();
    const auto parsed = std::from_chars(name.data() + 5, end, place.index);
    if (parsed.ec == std::errc{} && parsed.ptr == end && place.index >= 0) return place;
  }
  throw BadInput("unknown device '" + name + "': choose cuda, cuda:N, cpu, pinned or emulated");
}

rt::Device& Place::device() const {
  return type == Type::kCuda || type == Type::kPinned ? rt::cuda_device(index)
                                                      : rt::emulated_device();
}

rt::MemoryKind Place::kind() const {
  if (type == Type::kCpu) return rt::MemoryKind::kCpu;
  return type == Type::kPinned ? rt::MemoryKind::kPinned : rt::MemoryKind::kGpu;
}

std::pair<int, int> Place::dlpack() const {
  return {type == Type::kCuda ? 2 : type == Type::kPinned ? 3 : 1, index};
}

std::string Place::name() const {
  return type == Type::kCuda ? "cuda:" + std::to_string(index)
                             : kPlaceNames.at(static_cast<std::size_t>(type));
}

std::span<const TypeFacts> known_types() { return kTypes; }

const TypeFacts& facts_of(rt::ElementType type) {
  return *std::ranges::find(kTypes, type, &TypeFacts::type);
}

rt::ElementType element_type_from(const py::handle& dtype) {
  if (const auto type = find_type(dtype)) return *type;
  throw BadInput("unknown dtype " + std::string(py::repr(dtype)) + ": name one such as float32");
}

rt::Shape shape_from(const py::handle& size_or_sizes) {
  try {
    if (py::isinstance<py::sequence>(size_or_sizes)) return size_or_sizes.cast<rt::Shape>();
    return {size_or_sizes.cast<std::int64_t>()};
  } catch (const py::cast_error&) {
    throw BadInput("a shape is a whole number or a sequence of them, not " +
                   std::string(py::repr(size_or_sizes)));
  }
}

void bind_places(py::module_& module) {
  py::class_<Place>(module, "Device")
      .def(py::init(&Place::from), py::arg("name") = "cuda")
      .def(py::self == py::self)  // NOLINT(misc-redundant-expression)
      .def("__hash__", [](const Place& place) { return py::hash(py::str(place.name())); })
      .def("__str__", &Place::name)
      .def("__repr__", [](const Place& place) { return "Device('" + place.name() + "')"; })
      .def("__dlpack_device__", &Place::dlpack)
      .def(
          "synchronize", [](const Place& place) { place.device().synchronize(); },
          py::call_guard<py::gil_scoped_release>());

  using Type = rt::ElementType;
  const auto name = [](Type type) { return std::string(facts_of(type).name); };
  py::class_<Type>(module, "DType")
      .def(py::init(&element_type_from))
      .def_property_readonly("name", name)
      .def_property_readonly("itemsize", [](Type type) { return item_bytes(type.dtype); })
      .def("__eq__", [](Type type, const py::handle& other) { return find_type(other) == type; })
      .def("__hash__", [=](Type type) { return py::hash(py::str(name(type))); })
      .def("__str__", name)
      .def("__repr__", [=](Type type) { return "DType('" + name(type) + "')"; })
      .def("__dlpack_data_type__", [](Type type) {
        return std::tuple(facts_of(type).dlpack_code, 8 * item_bytes(type.dtype), 1);
      });
}

}  // namespace memplan::bindings
