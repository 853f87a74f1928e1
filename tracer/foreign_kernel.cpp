#include "tracer/foreign_kernel.h"

#include "tracer/attribution.h"
#include "tracer/device_memory.h"
#include "tracer/identities.h"
#include "tracer/known_values.h"
#include "tracer/session.h"

namespace memplan::tracer {

void record_kernel(const ForeignKernel& kernel) {
  const SiteId site = enter_op(recorder().intern(kernel.name));
  std::vector<Recorder::Ticket> operands;
  double traffic = 0;
  for (const auto* tensors : {&kernel.reads, &kernel.writes}) {
    for (const at::Tensor& tensor : *tensors) {
      const Block* block = find_block(tensor);
      if (block == nullptr) continue;
      operands.push_back(block->ticket);
      traffic += static_cast<double>(tensor.nbytes());
    }
  }
  recorder().add_op(site, kernel.provenance, roofline(kernel.flops, traffic, session().target.gpu),
                    operands);

  std::vector<c10::DataPtr> workspace;
  workspace.reserve(kernel.workspace.size());
  for (const Bytes bytes : kernel.workspace) {
    workspace.push_back(
        allocate_device({.bytes = bytes, .upper_bytes = bytes, .category = Category::kWorkspace}));
  }
  // A kernel's local tensors are destroyed in the opposite order to that in which they were made.
  while (!workspace.empty()) workspace.pop_back();
  identify_kernel(kernel.name, kernel.reads, kernel.writes);
  for (const at::Tensor& tensor : kernel.writes) forget(tensor);
}

}  // namespace memplan::tracer
