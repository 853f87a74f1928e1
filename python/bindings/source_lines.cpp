// Reads the Python stack for the tracer. It runs for every op, so it caches by code object.
#include <unordered_map>

#include "python/bindings/topics.h"
#include "tracer/attribution.h"
#include "tracer/recorder.h"

namespace memplan::bindings {
namespace {

struct Code {
  py::object owner;  // keeps the key's address from being reused
  std::string file;  // empty for code that no report should name
  bool is_users = false;
  std::unordered_map<int, TextId> lines;  // by instruction
};

// Guarded by the GIL, and never destroyed.
struct Cache {
  py::object classify;
  std::unordered_map<PyObject*, Code> codes;
};
Cache* cache = nullptr;

Code& code_of(PyFrameObject* frame) {
  const auto object =
      py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  if (const auto found = cache->codes.find(object.ptr()); found != cache->codes.end())
    return found->second;
  auto [file, is_users] =
      cache->classify(object.attr("co_filename")).cast<std::pair<std::string, bool>>();
  return cache->codes.try_emplace(object.ptr(), Code{object, std::move(file), is_users, {}})
      .first->second;
}

TextId line_of(PyFrameObject* frame, Code& code) {
  TextId& line = code.lines[PyFrame_GetLasti(frame)];
  if (line == 0)
    line =
        tracer::recorder().intern(code.file + ':' + std::to_string(PyFrame_GetLineNumber(frame)));
  return line;
}

tracer::SourceLines locate() {
  tracer::SourceLines lines;
  if (Py_IsInitialized() == 0) return lines;
  const py::gil_scoped_acquire_simple gil;
  auto held = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (held && lines.user == 0) {
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    Code& code = code_of(frame);
    if (code.is_users) {
      lines.user = line_of(frame, code);
    } else if (lines.library == 0 && !code.file.empty()) {
      lines.library = line_of(frame, code);
    }
    held = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  }
  return lines;
}

}  // namespace

void bind_source_lines(py::module_& module) {
  module.def("locate_sources", [](py::object classify) {
    if (cache == nullptr) cache = new Cache;
    *cache = {std::move(classify), {}};
    tracer::set_source_locator(locate);
  });
}

}  // namespace memplan::bindings
