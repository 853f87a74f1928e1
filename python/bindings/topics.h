// Declares the function that binds each topic. The first group makes up `_core`, which needs no
// torch. The second makes up `_tracer`, which links to torch. The two modules pass each other only
// plain Python values.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace memplan::bindings {

namespace py = pybind11;

void bind_trace(py::module_& module);
void bind_prediction(py::module_& module);
void bind_namespaces(py::module_& module);
void bind_placement(py::module_& module);
void bind_snapshot_reader(py::module_& module);
void bind_planner(py::module_& module);
void bind_layouts(py::module_& module);
void bind_chronicle(py::module_& module);
void bind_ops(py::module_& module);
void bind_allocator(py::module_& module);

void bind_recording(py::module_& module);
void bind_source_lines(py::module_& module);
void bind_compiled_code(py::module_& module);
void bind_virtual_device(py::module_& module);
void bind_live_run(py::module_& module);
void bind_passages(py::module_& module);
void bind_identities(py::module_& module);
void bind_live_log(py::module_& module);
void bind_probe(py::module_& module);
void bind_meta_tensor(py::module_& module);
void bind_tape(py::module_& module);
void bind_watch(py::module_& module);
void bind_paging(py::module_& module);
void bind_torch_arena(py::module_& module);

// Raises memplan's errors as the classes in memplan.errors.
void translate_errors();

}  // namespace memplan::bindings
