// Traces the ops that other libraries define, whose real kernels would reach the driver.
#pragma once

namespace memplan::tracer {

// Guards the ops defined since the last call, so that their own CUDA kernels never run.
// Call it after loading a library of ops, before their first use.
void guard_new_custom_ops();

}  // namespace memplan::tracer
