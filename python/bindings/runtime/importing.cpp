// Views of other libraries' arrays.
#include <bit>

#include "python/bindings/runtime/dlpack.h"

namespace memplan::bindings {
namespace {

using namespace py::literals;

struct Description {
  Place place;
  std::byte* data = nullptr;
  rt::Shape shape;
  rt::Shape byte_strides;  // empty if dense
  rt::ElementType type;
  bool read_only = false;
};

// `release` runs when the last view has gone, and its work is over.
DeviceView wrap(const Description& source, std::function<void()> release) {
  const Bytes bytes = rt::bytes_of(source.shape, source.type);
  Bytes expected = item_bytes(source.type.dtype);
  for (std::size_t dim = source.byte_strides.size(); bytes > 0 && dim-- > 0;) {
    if (source.shape.at(dim) != 1 && source.byte_strides[dim] != expected) {
      throw BadInput("the array is not contiguous: make a contiguous copy first");
    }
    expected *= source.shape[dim];
  }
  rt::Device& device = source.place.device();
  auto memory = rt::fixed_memory(source.place.kind(), source.data, bytes,
                                 [release = std::move(release)](rt::Uses& uses) {
                                   uses.synchronize();
                                   release();
                                 });
  return {{device, source.shape, source.type, std::move(memory)}, source.read_only};
}

DeviceView wrap(const Description& source, const py::handle& owner) {
  DeviceView view = wrap(source, [owner] {
    if (Py_IsInitialized() == 0) return;
    const py::gil_scoped_acquire gil;
    owner.dec_ref();
  });
  owner.inc_ref();
  return view;
}

template <class Managed>
DeviceView take_over(Managed* managed, bool read_only) {
  const DLTensor& tensor = managed->dl_tensor;
  Description source{place_from(tensor.device),
                     static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
                     {tensor.shape, tensor.shape + tensor.ndim},
                     {},
                     element_type_from_dlpack(tensor.dtype),
                     read_only};
  for (int dim = 0; tensor.strides != nullptr && dim < tensor.ndim; ++dim) {
    source.byte_strides.push_back(tensor.strides[dim] * item_bytes(source.type.dtype));
  }
  return wrap(source, [managed] {
    if (managed->deleter != nullptr && Py_IsInitialized() != 0) managed->deleter(managed);
  });
}

DeviceView from_capsule(const py::capsule& capsule) {
  const std::string name = capsule.name() != nullptr ? capsule.name() : "";
  if (name != "dltensor" && name != "dltensor_versioned")
    throw BadInput("that is no unused DLPack capsule");
  const bool legacy = name == "dltensor";
  DeviceView view = legacy ? take_over(capsule.get_pointer<DLManagedTensor>(), false)
                           : adopt(capsule.get_pointer<DLManagedTensorVersioned>());
  PyCapsule_SetName(capsule.ptr(), legacy ? "used_dltensor" : "used_dltensor_versioned");
  return view;
}

DeviceView from_dlpack(const py::handle& source, const PyStream* stream) {
  const auto [type, index] = source.attr("__dlpack_device__")().cast<std::pair<int, int>>();
  py::dict arguments;
  std::optional<rt::Stream> on;
  if (type == kDLCUDA) {
    on = stream != nullptr && stream->get().device().ordinal() == index
             ? stream->get()
             : current_stream(rt::cuda_device(index));
    // To DLPack, 1 is the default stream.
    arguments["stream"] = std::max<std::uintptr_t>(1, std::bit_cast<std::uintptr_t>(on->handle()));
  }
  py::object capsule;
  try {
    capsule = source.attr("__dlpack__")(**arguments,
                                        "max_version"_a = std::pair(1, DLPACK_MINOR_VERSION));
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    capsule = source.attr("__dlpack__")(**arguments);
  }
  DeviceView view = from_capsule(capsule);
  if (on) view.array.memory()->uses().add(*on);
  return view;
}

DeviceView from_interface(const py::handle& source, const py::dict& fields, Place place) {
  const auto [address, read_only] = fields["data"].cast<std::pair<std::uintptr_t, bool>>();
  const py::object strides = fields.attr("get")("strides");
  DeviceView view = wrap({place, std::bit_cast<std::byte*>(address), shape_from(fields["shape"]),
                          strides.is_none() ? rt::Shape{} : shape_from(strides),
                          bindings::element_type_from(py::object(fields["typestr"])), read_only},
                         source);
  if (const py::object stream = fields.attr("get")("stream"); !stream.is_none()) {
    const auto handle = std::bit_cast<void*>(stream.cast<std::uintptr_t>());
    view.array.memory()->uses().add(rt::Stream::view(place.device(), handle));
  }
  return view;
}

}  // namespace

rt::ElementType element_type_from_dlpack(DLDataType dtype) {
  for (const TypeFacts& facts : known_types()) {
    if (facts.dlpack_code == dtype.code && 8 * item_bytes(facts.type.dtype) == dtype.bits &&
        dtype.lanes == 1) {
      return facts.type;
    }
  }
  throw BadInput("no array holds DLPack's type " + std::to_string(dtype.code) + " of " +
                 std::to_string(dtype.bits) + " bits");
}

Place place_from(DLDevice device) {
  if (device.device_type == kDLCPU) return {Place::Type::kCpu};
  if (device.device_type == kDLCUDAHost) return {Place::Type::kPinned};
  if (device.device_type == kDLCUDA) return {Place::Type::kCuda, device.device_id};
  throw BadInput("DLPack's device type " + std::to_string(device.device_type) +
                 " is not CPU, CUDA or pinned");
}

DeviceView adopt(DLManagedTensorVersioned* tensor) {
  if (tensor->version.major != 1) throw BadInput("the tensor is not of DLPack 1.x");
  return take_over(tensor, (tensor->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0);
}

DeviceView view_of(const py::handle& source, const PyStream* stream) {
  if (py::isinstance<DeviceView>(source)) {
    const auto& ours = source.cast<const DeviceView&>();
    return {{ours.array.device(), ours.array.shape(), ours.array.type(), ours.array.memory()},
            ours.read_only};
  }
  if (py::isinstance<py::capsule>(source))
    return from_capsule(py::reinterpret_borrow<py::capsule>(source));
  if (py::hasattr(source, "__dlpack__")) return from_dlpack(source, stream);
  if (py::hasattr(source, "__cuda_array_interface__")) {
    return from_interface(source, source.attr("__cuda_array_interface__"), {});
  }
  if (PyObject_CheckBuffer(source.ptr()) != 0) {
    return from_dlpack(py::module_::import("numpy").attr("asarray")(
                           py::memoryview(py::reinterpret_borrow<py::object>(source))),
                       stream);
  }
  throw BadInput("expected an array, not " +
                 std::string(py::str(py::type::handle_of(source).attr("__name__"))));
}

void keep_until_done(DeviceView view) {
  // Guarded by the GIL. Releasing an array may run Python code that comes back here, so the arrays
  // are taken out of the list first.
  static auto* const kept = new std::vector<DeviceView>;
  std::vector<DeviceView> all = std::exchange(*kept, {});
  all.push_back(std::move(view));
  for (DeviceView& each : all) {
    if (!each.array.memory()->uses().unfinished().empty()) kept->push_back(std::move(each));
  }
}

}  // namespace memplan::bindings
