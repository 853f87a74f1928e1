// Our arrays as other libraries take them: DLPack, its C exchange table, and CUDA's array
// interface.
#include <bit>

#include "python/bindings/runtime/dlpack.h"
#include "runtime/buffer_manager.h"

namespace memplan::bindings {
namespace {

using namespace py::literals;

// Holds the memory in place for as long as the consumer has it.
template <class Managed>
struct Export {
  explicit Export(const DeviceView& view)
      : locked(view.array.memory()), shape(view.array.shape()), strides(shape.size(), 1) {
    for (std::size_t dim = shape.size(); dim-- > 1;) {
      strides[dim - 1] = strides[dim] * std::max<std::int64_t>(shape[dim], 1);
    }
    const auto [type, index] = Place::of(view.array).dlpack();
    const rt::ElementType element = view.array.type();
    managed.dl_tensor = {locked.data(),
                         {static_cast<DLDeviceType>(type), index},
                         static_cast<std::int32_t>(shape.size()),
                         {static_cast<std::uint8_t>(facts_of(element).dlpack_code),
                          static_cast<std::uint8_t>(8 * item_bytes(element.dtype)), 1},
                         shape.data(),
                         strides.data(),
                         0};
    managed.manager_ctx = this;
    managed.deleter = [](Managed* self) { delete static_cast<Export*>(self->manager_ctx); };
    if constexpr (requires { managed.flags; }) {
      managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
      managed.flags = view.read_only ? DLPACK_FLAG_BITMASK_READ_ONLY : 0;
    }
  }

  rt::Locked locked;
  rt::Shape shape;
  rt::Shape strides;
  Managed
      managed{};  // NOLINT(bugprone-invalid-enum-default-initialization): the constructor fills it
};
using Versioned = Export<DLManagedTensorVersioned>;

bool is_on_gpu(const rt::Array& array) { return Place::of(array).type == Place::Type::kCuda; }

// Orders a consumer that uses `stream` after the array's work.
void hand_over(const rt::Array& array, const rt::Stream& stream) {
  rt::Uses& uses = array.memory()->uses();
  is_on_gpu(array) ? uses.precede(stream) : uses.synchronize();
}

template <class Managed>
py::capsule to_capsule(std::unique_ptr<Export<Managed>> exported) {
  static constexpr const char* kName =
      std::is_same_v<Managed, DLManagedTensor> ? "dltensor" : "dltensor_versioned";
  return py::reinterpret_steal<py::capsule>(
      PyCapsule_New(&exported.release()->managed, kName, [](PyObject* capsule) {
        if (PyCapsule_IsValid(capsule, kName) == 0) return;
        auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(capsule, kName));
        unused->deleter(unused);
      }));
}

py::capsule to_dlpack(DeviceView view, std::optional<std::intptr_t> stream,
                      std::optional<std::pair<int, int>> max_version,
                      std::optional<std::pair<int, int>> wanted, std::optional<bool> copy) {
  const auto [type, index] = wanted.value_or(Place::of(view.array).dlpack());
  const bool moves = std::pair(type, index) != Place::of(view.array).dlpack();
  const bool relabels = type == kDLCPU && view.array.kind() != rt::MemoryKind::kGpu;
  const bool copies = copy == true || (moves && !relabels);
  if (moves && (type != kDLCPU || (copies && copy == false))) {
    throw py::buffer_error("the array is on another device: copy it there first");
  }
  rt::Device& device = view.array.device();
  if (copies) {
    view = {rt::BufferManager(current_stream(device))
                .copy_from(view.array, moves ? rt::MemoryKind::kCpu : view.array.kind())};
  }
  // 1 and 2 are also the driver's own handles for its two default streams.
  const std::intptr_t handle = stream.value_or(0);
  if (handle != -1) hand_over(view.array, rt::Stream::view(device, std::bit_cast<void*>(handle)));
  if (device.ordinal() >= 0) view.array.memory()->uses().add_unknown(device);

  const auto finish = [&]<class Managed>(std::unique_ptr<Export<Managed>> exported) {
    // torch.from_dlpack refuses pinned memory's own type, so it goes as the CPU's unless asked for.
    const bool as_cpu = type == kDLCUDAHost && !wanted;
    exported->managed.dl_tensor.device = {as_cpu ? kDLCPU : static_cast<DLDeviceType>(type), index};
    if constexpr (requires { exported->managed.flags; }) {
      exported->managed.flags |= copies ? DLPACK_FLAG_BITMASK_IS_COPIED : 0;
    }
    return to_capsule(std::move(exported));
  };
  if (max_version && max_version->first >= 1) return finish(std::make_unique<Versioned>(view));
  if (view.read_only) throw py::buffer_error("DLPack before 1.0 cannot mark an array as read-only");
  return finish(std::make_unique<Export<DLManagedTensor>>(view));
}

// Consumers of CUDA's array interface never say when they are done, so the memory can never be
// moved again.
py::dict array_interface(const DeviceView& view) {
  const rt::Array& array = view.array;
  const char* typestr = facts_of(array.type()).typestr;
  if (!is_on_gpu(array) || typestr == nullptr) {
    throw py::attribute_error(
        "only arrays on a GPU, of a type that NumPy has, have this interface");
  }
  const rt::Stream stream = current_stream(array.device());
  hand_over(array, stream);
  array.memory()->uses().add_unknown(array.device());
  array.memory()->lock();
  return py::dict(
      "version"_a = 3, "shape"_a = py::tuple(py::cast(array.shape())), "typestr"_a = typestr,
      "strides"_a = py::none(),
      "data"_a = std::pair(std::bit_cast<std::uintptr_t>(array.data()), view.read_only),
      "stream"_a = std::max<std::uintptr_t>(1, std::bit_cast<std::uintptr_t>(stream.handle())));
}

// The table's functions may not throw.
template <class Action>
int reporting_to_python(const Action& action) noexcept {
  try {
    action();
    return 0;
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_BufferError, error.what());
    return -1;
  }
}

int allocate_tensor(DLTensor* like, DLManagedTensorVersioned** out, void* context,
                    void (*set_error)(void*, const char*, const char*)) noexcept {
  try {
    const Place place = place_from(like->device);
    const rt::Stream stream = current_stream(place.device());
    const auto kind =
        place.type == Place::Type::kPinned ? rt::MemoryKind::kPinnedPool : place.kind();
    const rt::Array array = rt::BufferManager(stream).allocate(
        kind, {like->shape, like->shape + like->ndim}, element_type_from_dlpack(like->dtype));
    if (is_on_gpu(array)) array.memory()->uses().add_open(stream);
    *out = &(new Versioned({array}))->managed;
    return 0;
  } catch (const OutOfMemory& error) {
    set_error(context, "MemoryError", error.what());
  } catch (const std::exception& error) {
    set_error(context, "RuntimeError", error.what());
  }
  return -1;
}

int export_tensor(void* object, DLManagedTensorVersioned** out) noexcept {
  return reporting_to_python([&] {
    const auto& view = py::handle(static_cast<PyObject*>(object)).cast<const DeviceView&>();
    const rt::Stream stream = current_stream(view.array.device());
    hand_over(view.array, stream);
    if (is_on_gpu(view.array)) view.array.memory()->uses().add_open(stream);
    *out = &std::make_unique<Versioned>(view).release()->managed;
  });
}

int import_tensor(DLManagedTensorVersioned* tensor, void** out) noexcept {
  return reporting_to_python([&] {
    DeviceView view = adopt(tensor);
    if (is_on_gpu(view.array))
      view.array.memory()->uses().add_open(current_stream(view.array.device()));
    *out = py::cast(DeviceArray{std::move(view)}).release().ptr();
  });
}

int work_stream(DLDeviceType type, std::int32_t index, void** out) noexcept {
  return reporting_to_python(
      [&] { *out = type == kDLCUDA ? current_stream(rt::cuda_device(index)).handle() : nullptr; });
}

// It offers no borrowed views. A block is kept in place until its export is deleted, and a borrowed
// view is never deleted.
DLPackExchangeAPI exchange_table{{{DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION}, nullptr},
                                 allocate_tensor,
                                 export_tensor,
                                 import_tensor,
                                 nullptr,
                                 work_stream};

}  // namespace

void bind_exchange(py::module_& module, py::class_<DeviceView>& view) {
  view.def("__dlpack__", to_dlpack, py::kw_only(), "stream"_a = py::none(),
           "max_version"_a = py::none(), "dl_device"_a = py::none(), "copy"_a = py::none())
      .def("__dlpack_device__", [](const DeviceView& v) { return Place::of(v.array).dlpack(); })
      .def_property_readonly("__cuda_array_interface__", array_interface)
      .def("__tvm_ffi_env_stream__", [](const DeviceView& v) {
        if (!is_on_gpu(v.array)) throw Error("an array on the host has no stream");
        return std::bit_cast<std::uintptr_t>(current_stream(v.array.device()).handle());
      });
  view.attr("__dlpack_c_exchange_api__") = py::capsule(&exchange_table, "dlpack_exchange_api");
  module.def("from_dlpack", [](const py::handle& source) { return view_of(source); });
}

}  // namespace memplan::bindings
