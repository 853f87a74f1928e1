// Traces the ops that other libraries define, whose real kernels would reach the driver.
#pragma once

#include <string>

namespace memplan::tracer {

// Guards the ops defined since the last call, so that their own CUDA kernels never run.
// Call it after loading a library of ops, before their first use.
void guard_new_custom_ops();

// The ops whose names start so are not guarded, and run their own kernels. Call it before they are
// defined, and only if whatever those kernels launch has been replaced.
void let_through(std::string prefix);

}  // namespace memplan::tracer
