// Lists a model's modules, and sums up their attributes. --whole-run does both at each step.
#include <algorithm>
#include <bit>
#include <memory_resource>
#include <unordered_set>

#include "python/bindings/topics.h"

namespace memplan::bindings {
namespace {

// The objects that a walk has met. It takes its memory in a few large pieces.
class Seen {
 public:
  bool is_new(py::handle object) { return seen_.insert(object.ptr()).second; }

 private:
  static constexpr std::size_t kUsualCount = 1024;

  std::pmr::monotonic_buffer_resource memory_{32 * kUsualCount};
  std::pmr::unordered_set<PyObject*> seen_{kUsualCount, &memory_};
};

bool is_plain(PyObject* value) {
  return value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) ||
         PyFloat_CheckExact(value) || PyUnicode_CheckExact(value);
}

bool is_container(PyObject* value) {
  return PyDict_CheckExact(value) || PyODict_CheckExact(value) || PyList_CheckExact(value) ||
         PySet_CheckExact(value);
}

// A hash of the dicts' values: of a plain value itself, of a container's length, and of anything
// else's identity. Those others are returned too, each once.
std::pair<std::uint64_t, py::list> summarise(const std::vector<py::dict>& namespaces) {
  std::uint64_t hash = 0;
  py::list others;
  Seen seen;
  for (const py::dict& each : namespaces) {
    for (const auto& [name, value] : each) {
      auto part = static_cast<std::uint64_t>(std::bit_cast<std::uintptr_t>(value.ptr()));
      if (is_plain(value.ptr())) {
        part = static_cast<std::uint64_t>(py::hash(value));
      } else if (is_container(value.ptr())) {
        part = py::len(value);
      } else if (seen.is_new(value)) {
        others.append(value);
      }
      hash = (hash ^ part) * 0x100000001b3U + (hash >> 29U) + 1;
    }
  }
  return {hash, others};
}

template <class Visit>
void for_each_member(py::handle module, const py::str& kind, const Visit& visit) {
  // The ordinary lookup goes through a slow wrapper in any class that has a __getattr__.
  PyObject* const own = PyObject_GenericGetAttr(module.ptr(), kind.ptr());
  if (own == nullptr) PyErr_Clear();
  const auto members =
      own != nullptr ? py::reinterpret_steal<py::object>(own) : py::object(module.attr(kind));
  if (PyDict_CheckExact(members.ptr()) && PyDict_GET_SIZE(members.ptr()) == 0) return;
  // An OrderedDict's order may differ from that of the dict inside it.
  const py::object items =
      PyDict_CheckExact(members.ptr()) ? members : py::dict(members.attr("items")());
  for (const auto& [name, member] : py::reinterpret_borrow<py::dict>(items)) {
    if (!member.is_none()) visit(name, member);
  }
}

// Visits each module once, in the order of torch.nn.Module.modules, with the names that lead to it.
template <class Visit>
void walk(py::handle root, const Visit& visit) {
  struct Waiting {
    py::handle name;
    py::handle module;
    std::size_t depth;
  };
  const py::str children("_modules");
  Seen seen;
  std::vector<Waiting> waiting{{{}, root, 0}};
  std::vector<py::handle> path;
  while (!waiting.empty()) {
    const Waiting next = waiting.back();
    waiting.pop_back();
    if (!seen.is_new(next.module)) continue;
    path.resize(next.depth);
    if (next.depth > 0) path.back() = next.name;
    visit(path, next.module);
    const auto first = std::ssize(waiting);
    for_each_member(next.module, children, [&](py::handle name, py::handle child) {
      waiting.push_back({name, child, next.depth + 1});
    });
    std::reverse(waiting.begin() + first, waiting.end());
  }
}

py::list modules_of(const py::object& root) {
  py::list found;
  walk(root, [&](const auto&, py::handle module) { found.append(module); });
  return found;
}

// What one of torch's walks would give, and the types of the modules.
using Listing = std::pair<py::list, py::set>;

// `add` is given the list, and each module with its path.
template <class Add>
Listing listing(const py::object& root, const Add& add) {
  py::list found;
  std::unordered_set<PyTypeObject*> known;
  py::set types;
  walk(root, [&](const std::vector<py::handle>& path, py::handle module) {
    if (known.insert(Py_TYPE(module.ptr())).second) types.add(py::type::handle_of(module));
    add(found, path, module);
  });
  return {found, types};
}

// Each name ends in a dot.
std::string joined(const std::vector<py::handle>& path) {
  std::string text;
  for (const py::handle part : path) text.append(part.cast<std::string_view>()) += '.';
  return text;
}

Listing list_parameters(const py::object& root, bool with_names) {
  const py::str parameters("_parameters");
  Seen seen;
  return listing(root, [&](py::list& found, const auto& path, py::handle module) {
    for_each_member(module, parameters, [&](py::handle name, py::handle parameter) {
      if (!seen.is_new(parameter)) return;
      if (!with_names) return found.append(parameter);
      found.append(py::make_tuple(joined(path).append(name.cast<std::string_view>()), parameter));
    });
  });
}

Listing list_named_modules(const py::object& root) {
  return listing(root, [](py::list& found, const auto& path, py::handle module) {
    std::string name = joined(path);
    if (!name.empty()) name.pop_back();
    found.append(py::make_tuple(name, module));
  });
}

}  // namespace

void bind_namespaces(py::module_& module) {
  module.def("summarise", summarise);
  module.def("modules_of", modules_of);
  module.def("list_parameters", list_parameters);
  module.def("list_named_modules", list_named_modules);
}

}  // namespace memplan::bindings
