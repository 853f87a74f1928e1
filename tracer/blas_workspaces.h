// Imitates the workspaces that PyTorch allocates for cuBLAS, one for each handle and stream.
#pragma once

#include <c10/core/Allocator.h>

namespace memplan::tracer {

// Allocates the workspace that a cuBLAS call (cuBLASLt if `lt`) on this thread and stream needs. If
// the target keeps workspaces between calls, this keeps it too and returns null. Otherwise the
// caller holds the result for the length of the call.
c10::DataPtr use_blas_workspace(bool lt);

// Frees the kept workspaces, as torch._C._cuda_clearCublasWorkspaces does.
void clear_blas_workspaces();

}  // namespace memplan::tracer
