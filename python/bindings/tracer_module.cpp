#include "python/bindings/topics.h"

PYBIND11_MODULE(_tracer, module) {
  namespace bindings = memplan::bindings;
  bindings::translate_errors();
  bindings::bind_recording(module);
  bindings::bind_source_lines(module);
  bindings::bind_virtual_device(module);
  bindings::bind_live_run(module);
  bindings::bind_passages(module);
  bindings::bind_compiled_code(module);
  bindings::bind_identities(module);
  bindings::bind_live_log(module);
  bindings::bind_probe(module);
  bindings::bind_meta_tensor(module);
  bindings::bind_tape(module);
  bindings::bind_watch(module);
  bindings::bind_paging(module);
  bindings::bind_torch_arena(module);
}
