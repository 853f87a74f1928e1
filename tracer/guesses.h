#pragma once

#include <optional>

#include "tracer/op_traits.h"

// The policies for values that cannot be known. docs/tracing.md lists them.
namespace memplan::tracer {

// What stands in for every element of an unknown result, where the default would mislead:
// torch.isfinite(loss).all() should hold and torch.isnan(loss).any() should not.
std::optional<double> typical_result(const OpTraits& op, Arguments arguments,
                                     const c10::Stack& results);

// Whether an argument that the op may write keeps its value: no gradient overflows.
bool is_assumed_unchanged(const OpTraits& op, std::size_t argument);

// Gives values to the indices from top-k, argmax, sort and the like, by the routing policy.
void guess_indices(const OpTraits& op, Arguments arguments, const c10::Stack& results);

// The script reads an unknown tensor. Returns the value that it gets for every element.
double guess_for_host(const at::Tensor& tensor);

// Notes a guess that the script can act on. It refuses after too many in one step, which is how a
// loop that waits for a value to change would otherwise hang.
void note_guess(const std::string& statement);
void reset_guess_count();

}  // namespace memplan::tracer
