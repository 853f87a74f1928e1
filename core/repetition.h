// Lengthens a trace by steps that were not traced. An allocator's layout can take several steps to
// settle, and repeating a step's requests is far quicker than running the step again.
#pragma once

#include "core/trace.h"

namespace memplan {

// The trace with its last whole step so many more times, before whatever follows that step. Each
// repeat frees what the one before left, such as its gradients, as the step did for its own
// predecessor. What the step made for good is not made again. A trace of under two steps stays as
// it is.
Trace with_last_step_repeated(const Trace& trace, int times);

}  // namespace memplan
