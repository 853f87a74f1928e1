// The one-line texts in which calls and footprints are cached and shown: see docs/formats.md. For
// example, a call and its footprint:
//   aten::mm(f32[4,256]{256,1},f32[256,1024]{1024,1})|tf32
//   +16384 blas => (f32[4,1024]{1024,1}#0)
#pragma once

#include <string>
#include <string_view>

#include "ops/footprint.h"
#include "ops/op_call.h"

namespace memplan {

std::string to_text(const OpCall& call);
std::string to_text(const Footprint& footprint);

// Both throw BadInput, naming the position, for text that is malformed or beyond the limits.
OpCall parse_op_call(std::string_view text);
Footprint parse_footprint(std::string_view text);

}  // namespace memplan
