// Writes a Trace as bytes, and reads it back. docs/formats.md describes the format.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/trace.h"

namespace memplan {

inline constexpr std::string_view kTraceMagic = "MEMPLANT";
inline constexpr std::uint64_t kTraceFormat = 1;

std::string encode_trace(const Trace& trace);

// Throws BadInput unless `data` is a whole, valid trace of a format that this release knows.
Trace decode_trace(std::string_view data);

}  // namespace memplan
