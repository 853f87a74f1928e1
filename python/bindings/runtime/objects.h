// The runtime's values as Python holds them, and what the files of `_runtime` share.
#pragma once

#include <optional>

#include "core/errors.h"
#include "python/bindings/topics.h"
#include "runtime/array.h"

namespace memplan::bindings {

namespace rt = runtime;

// memplan.runtime.Device, which says where memory lies. Constructing one does not load the driver.
struct Place {
  enum class Type : std::uint8_t { kCuda, kEmulated, kCpu, kPinned };

  Type type = Type::kCuda;
  int index = 0;

  static Place of(const rt::Array& array);
  static Place of(const rt::Device& device);
  static Place from(const py::object& name_or_place);
  // The device whose streams serve it.
  [[nodiscard]] rt::Device& device() const;
  [[nodiscard]] rt::MemoryKind kind() const;
  [[nodiscard]] std::pair<int, int> dlpack() const;
  [[nodiscard]] std::string name() const;
  bool operator==(const Place&) const = default;
};

// A stream or an event, which Python can free before the object itself goes.
template <class T>
struct Freeable {
  std::optional<T> held;

  [[nodiscard]] const T& get() const {
    if (!held) throw BadInput("the stream or event was freed");
    return *held;
  }
};
using PyStream = Freeable<rt::Stream>;
using PyEvent = Freeable<rt::Event>;

struct DeviceView {
  rt::Array array;
  bool read_only = false;
};
struct DeviceArray : DeviceView {};

// This thread's innermost `with stream:` on that device, or else its default stream.
rt::Stream current_stream(rt::Device& device);

// Takes a dtype of the runtime, of NumPy or of torch, or a dtype's name.
rt::ElementType element_type_from(const py::handle& dtype);
rt::Shape shape_from(const py::handle& size_or_sizes);

struct TypeFacts {
  rt::ElementType type;
  const char* name;
  int dlpack_code;
  const char* typestr;  // of the array interface; null if it has none
};
std::span<const TypeFacts> known_types();
const TypeFacts& facts_of(rt::ElementType type);

// A view of one of our arrays, of a host buffer, or of anything that speaks DLPack or CUDA's array
// interface. It keeps its source alive, and is ordered after the source's work on the current
// stream.
DeviceView view_of(const py::handle& source, const PyStream* stream = nullptr);
// Keeps a foreign array alive until the work queued on it is over.
void keep_until_done(DeviceView view);

// Copies between any two things that view_of takes. With no stream, it waits for the copy.
void transfer(const py::handle& to, const py::handle& from, const PyStream* stream);

void bind_places(py::module_& module);
void bind_streams(py::module_& module);
void bind_arrays(py::module_& module);
void bind_exchange(py::module_& module, py::class_<DeviceView>& view);
void bind_allocators(py::module_& module);
void bind_transfers(py::module_& module);

}  // namespace memplan::bindings
