// What the tracer answers when a script needs a value that cannot be known. docs/tracing.md lists
// these policies.
#pragma once

#include <optional>

#include "tracer/op_traits.h"

namespace memplan::tracer {

// A value for every element of an unknown result, if the default guess would mislead the script.
// For example, torch.isfinite(loss).all() should hold, and torch.isnan(loss).any() should not.
std::optional<double> typical_result(const OpTraits& op, Arguments arguments,
                                     const c10::Stack& results);

// Whether to assume that the op leaves this writable argument as it is. That is how no gradient is
// ever found to overflow.
bool is_assumed_unchanged(const OpTraits& op, std::size_t argument);

// Gives values to the indices from top-k, argmax, sort and the like, by the routing policy.
void guess_indices(const OpTraits& op, Arguments arguments, const c10::Stack& results);

// The value that the script gets, for every element, when it reads an unknown tensor.
double guess_for_host(const at::Tensor& tensor);

// Notes a guess that the script can act on. After too many in one step it refuses the program,
// because a loop that waits for a value to change would otherwise hang.
void note_guess(const std::string& statement);
void reset_guess_count();

}  // namespace memplan::tracer
