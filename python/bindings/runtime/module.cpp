#include "python/bindings/runtime/objects.h"

PYBIND11_MODULE(_runtime, module) {
  namespace bindings = memplan::bindings;
  bindings::translate_errors();
  bindings::bind_places(module);
  bindings::bind_streams(module);
  bindings::bind_arrays(module);
  bindings::bind_allocators(module);
  bindings::bind_transfers(module);
}
