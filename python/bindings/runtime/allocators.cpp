// The buffer manager, the arena and the chunk store.
#include "python/bindings/runtime/objects.h"
#include "runtime/arena.h"
#include "runtime/buffer_manager.h"
#include "runtime/chunk_store.h"
#include "runtime/pinned_pool.h"

namespace memplan::bindings {
namespace {

using namespace py::literals;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

rt::MemoryKind kind_named(const std::string& name) {
  constexpr std::array kNames{"gpu", "cpu", "pinned", "pinned_pool"};
  const auto* found = std::find(kNames.begin(), kNames.end(), name);
  if (found == kNames.end())
    throw BadInput("unknown kind '" + name + "': choose gpu, cpu, pinned or pinned_pool");
  return static_cast<rt::MemoryKind>(found - kNames.begin());
}

void bind_manager(py::module_& module) {
  using Manager = rt::BufferManager;
  const auto pinned_pool = [](const Manager& m) {
    return rt::shared_pinned_pool(m.stream().device());
  };
  py::class_<Manager>(module, "BufferManager")
      .def(py::init([](const PyStream& stream, bool trim) {
             return std::make_unique<Manager>(stream.get(), trim);
           }),
           "stream"_a, "trim_on_destruction"_a = false)
      .def_property_readonly("stream", [](const Manager& m) { return PyStream{m.stream()}; })
      .def(
          "allocate",
          [](const Manager& m, const py::handle& sizes, const py::handle& dtype,
             const std::string& kind) {
            const rt::Shape shape = shape_from(sizes);
            const rt::ElementType type = element_type_from(dtype);
            const py::gil_scoped_release release;
            return DeviceArray{{m.allocate(kind_named(kind), shape, type)}};
          },
          "shape"_a, "dtype"_a = "float32", "kind"_a = "gpu")
      .def(
          "copy",
          [](const Manager& m, const py::handle& source, const py::handle& target) {
            const PyStream stream{m.stream()};
            transfer(target, source, &stream);
          },
          "source"_a, "target"_a)
      .def(
          "copy_from",
          [](const Manager& m, const py::handle& source, const std::string& kind) {
            const PyStream stream{m.stream()};
            DeviceView from = view_of(source, &stream);
            DeviceArray result{{m.copy_from(from.array, kind_named(kind))}};
            if (!py::isinstance<DeviceView>(source)) keep_until_done(std::move(from));
            return result;
          },
          "source"_a, "kind"_a = "gpu")
      .def("zero",
           [](const Manager& m, const DeviceView& view) {
             if (view.read_only) throw BadInput("the array is read-only");
             m.zero(view.array);
           })
      .def_property_readonly("pool", &Manager::pool_usage)
      .def_property_readonly("pinned_pool",
                             [=](const Manager& m) { return pinned_pool(m)->usage(); })
      .def("trim_pool_to", &Manager::trim_pool_to, WithoutGil())
      .def("trim_pinned_pool", [=](const Manager& m) { pinned_pool(m)->trim(); }, WithoutGil());
}

void bind_arena(py::module_& module) {
  using Arena = std::shared_ptr<rt::Arena>;
  py::class_<rt::Arena, Arena>(module, "Arena")
      .def(py::init([](Bytes cap, const py::object& device, bool log) {
             return std::make_shared<rt::Arena>(Place::from(device).device(), cap, log);
           }),
           "cap"_a, "device"_a = "cuda", "log"_a = false)
      .def(
          "allocate",
          [](const Arena& arena, const py::handle& sizes, const py::handle& dtype) {
            const rt::Shape shape = shape_from(sizes);
            const rt::ElementType type = element_type_from(dtype);
            const py::gil_scoped_release release;
            return DeviceArray{{{arena->device(), shape, type,
                                 [arena](Bytes bytes) { return arena->allocate(bytes); }}}};
          },
          "shape"_a, "dtype"_a = "uint8")
      .def("trim", &rt::Arena::trim, "compact"_a = false, WithoutGil())
      .def_property_readonly("usage", &rt::Arena::usage)
      .def_property_readonly("page", &rt::Arena::page)
      .def_property_readonly("log", [](rt::Arena& arena) {
        py::list entries;
        for (const auto& [action, bytes, moved, usage] : arena.log()) {
          entries.append(py::dict("action"_a = action, "bytes"_a = bytes, "moved"_a = moved,
                                  "used"_a = usage.used, "reserved"_a = usage.reserved));
        }
        return entries;
      });
}

void bind_chunk_store(py::module_& module) {
  using Store = rt::ChunkStore;
  const auto bytes_view = [](const Store& store, std::shared_ptr<rt::Memory> memory) {
    return DeviceView{
        {store.load_stream().device(), {store.chunk_bytes()}, {DType::kU8}, std::move(memory)}};
  };
  const auto checked = [](const Store& store, const PyStream& stream) {
    if (&stream.get().device() != &store.load_stream().device())
      throw BadInput("the stream is of another device");
    return stream.get();
  };
  py::class_<Store, std::shared_ptr<Store>>(module, "ChunkStore")
      .def(py::init([](Bytes chunk_bytes, std::size_t chunks, const DeviceView& slots) {
             return std::make_shared<Store>(slots.array.device(), chunk_bytes, chunks,
                                            slots.array.memory());
           }),
           "chunk_bytes"_a, "chunks"_a, "slots"_a)
      .def("set_order", &Store::set_order, "order"_a, "distance"_a = 1)
      .def("prefetch", &Store::prefetch)
      .def(
          "acquire",
          [=](const std::shared_ptr<Store>& store, std::size_t chunk, const PyStream& stream) {
            std::byte* data = store->slot_data(store->acquire(chunk, checked(*store, stream)));
            return bytes_view(*store,
                              rt::fixed_memory(rt::MemoryKind::kGpu, data, store->chunk_bytes(),
                                               [store](rt::Uses& /*uses*/) {}));
          },
          "chunk"_a, "stream"_a)
      .def("_acquire_offset",
           [](Store& store, std::size_t chunk, const PyStream& stream) {
             return static_cast<Bytes>(store.acquire(chunk, stream.get())) * store.chunk_bytes();
           })
      .def(
          "release",
          [=](Store& store, std::size_t chunk, const PyStream& stream, bool modified) {
            store.release(chunk, checked(store, stream), modified);
          },
          "chunk"_a, "stream"_a, "modified"_a = false)
      .def("evict", &Store::evict)
      .def(
          "on_host",
          [=](Store& store, std::size_t chunk) { return bytes_view(store, store.on_host(chunk)); },
          WithoutGil())
      .def("is_resident", &Store::is_resident)
      .def_property_readonly("loads", [](Store& store) { return store.traffic().loads; })
      .def_property_readonly("write_backs",
                             [](Store& store) { return store.traffic().write_backs; })
      .def_property_readonly("_streams", [](const Store& store) {
        return std::pair(PyStream{store.load_stream()}, PyStream{store.store_stream()});
      });
}

}  // namespace

void bind_allocators(py::module_& module) {
  py::class_<rt::PoolUsage>(module, "Usage")
      .def_readonly("reserved", &rt::PoolUsage::reserved)
      .def_readonly("used", &rt::PoolUsage::used)
      .def_property_readonly("free", &rt::PoolUsage::free)
      .def("__repr__", [](rt::PoolUsage u) {
        return py::str("Usage(reserved={}, used={})").format(u.reserved, u.used);
      });
  bind_manager(module);
  bind_arena(module);
  bind_chunk_store(module);
}

}  // namespace memplan::bindings
