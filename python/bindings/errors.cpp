#include "core/errors.h"

#include "python/bindings/topics.h"

namespace memplan::bindings {

void translate_errors() {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    const auto raise = [](const char* name, const std::string& message) {
      // A message may quote a damaged file, and so need not be valid UTF-8.
      const auto text = py::reinterpret_steal<py::object>(
          PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "replace"));
      PyErr_SetObject(py::module_::import("memplan.errors").attr(name).ptr(), text.ptr());
    };
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const BadInput& error) {
      raise("BadInput", error.what());
    } catch (const Unsupported& error) {
      raise("Unsupported", error.what());
    } catch (const OutOfMemory& error) {
      raise("OutOfMemory", error.what());
    } catch (const Error& error) {
      raise("MemplanError", error.what());
    }
  });
}

}  // namespace memplan::bindings
