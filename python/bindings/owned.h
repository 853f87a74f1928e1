// Lets C++ code that does not hold the GIL own a Python object.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

namespace memplan::bindings {

// The last owner may be destroyed on any thread and at any time, as autograd's are.
inline std::shared_ptr<pybind11::object> shared(pybind11::object object) {
  return {new pybind11::object(std::move(object)), [](const pybind11::object* owned) {
            if (Py_IsInitialized() == 0) return;
            const pybind11::gil_scoped_acquire gil;
            delete owned;
          }};
}

}  // namespace memplan::bindings
