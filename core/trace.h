#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/bytes.h"
#include "core/torch_version.h"

namespace memplan {

// Indices into a Trace's tables. Text 0 is the empty string; site 0 is "nowhere".
using TextId = std::uint32_t;
using SiteId = std::uint32_t;
using AllocationId = std::uint32_t;
// 0 is the default stream.
using StreamId = std::uint32_t;

enum class Phase : std::uint8_t { kSetup, kForward, kBackward, kRecompute, kOptimizer, kOther };

enum class Category : std::uint8_t {
  kTemporary,
  kParameter,
  kGradient,
  kOptimizerState,
  kActivation,
  kWorkspace,
  kOther,
};
inline constexpr std::size_t kCategoryCount = 7;

std::string_view phase_name(Phase phase);
std::string_view category_name(Category category);

// Where in the program something happened. A backward op has its forward op's module and lines.
struct Site {
  TextId op = 0;
  TextId module = 0;
  TextId user_line = 0;     // "file:line" in the user's own code
  TextId library_line = 0;  // the innermost line outside torch, where that is a library's
  Phase phase = Phase::kSetup;

  bool operator==(const Site&) const = default;
};

struct Allocation {
  Bytes bytes = 0;        // as requested, unrounded; 0 if only the upper bound expects any
  Bytes upper_bytes = 0;  // above `bytes` where the size is an estimate
  SiteId site = 0;
  StreamId stream = 0;
  TextId shape = 0;  // such as "bf16[8,1024]"
  TextId name = 0;   // of a parameter, gradient or optimizer state
  // What the tracer was told. Activations follow from lifetimes: see memory/breakdown.h.
  Category category = Category::kTemporary;
  bool optional = false;  // the kernel makes do without it when memory is short
  bool pinned = false;    // page-locked host memory

  bool operator==(const Allocation&) const = default;
};

enum class EventKind : std::uint8_t {
  kAlloc,
  kFree,
  kRecordStream,  // `value`: a stream that also uses the allocation
  kSynchronize,   // the host waits for the device
  kEmptyCache,
  kSetLimit,  // `value`: a cap on reserved bytes
  kStepEnd,
};

struct Event {
  EventKind kind = EventKind::kAlloc;
  SiteId site = 0;  // for a free: the op that was running, or ran last, on that thread
  AllocationId allocation = 0;
  std::int64_t value = 0;

  bool operator==(const Event&) const = default;
};

// How many op calls took their footprint from each source.
struct OpCounts {
  std::int64_t measured = 0;
  std::int64_t ruled = 0;
  std::int64_t estimated = 0;

  bool operator==(const OpCounts&) const = default;
};

// Everything a run asked of its allocators, in order. It does not depend on allocator settings.
struct Trace {
  std::string gpu;
  TorchVersion torch;
  std::map<std::string, std::string> properties;
  std::vector<std::string> assumptions;
  OpCounts op_counts;
  std::vector<std::string> texts{""};
  std::vector<Site> sites{Site{}};
  std::vector<Allocation> allocations;  // in order of their kAlloc events
  std::vector<Event> events;

  bool operator==(const Trace&) const = default;
};

// Throws BadInput unless every index is in range and every free follows its allocation, once.
void validate(const Trace& trace);

}  // namespace memplan
