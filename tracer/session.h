// The state of the trace in progress that every kernel can reach, and the way to refuse a program.
#pragma once

#include <string>

#include "tracer/tracer.h"

namespace memplan::tracer {

// The settings of the trace in progress. They change only in start().
struct Session {
  Options options;
  Target target;
  std::uint32_t number = 0;
};

const Session& session();

// Throws Unsupported. The refusal is also noted, in case the script catches it and goes on.
[[noreturn]] void refuse(const std::string& cause_and_remedy);

}  // namespace memplan::tracer
