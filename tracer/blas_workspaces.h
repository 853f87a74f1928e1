#pragma once

#include <c10/core/Allocator.h>

namespace memplan::tracer {

// Takes the workspace that a cuBLAS (or cuBLASLt) call on this thread and stream needs.
// The pointer is set only where the workspace lasts for just that call.
c10::DataPtr use_blas_workspace(bool lt);

// torch._C._cuda_clearCublasWorkspaces
void clear_blas_workspaces();

}  // namespace memplan::tracer
