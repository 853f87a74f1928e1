#include "core/trace_file.h"

#include <gtest/gtest.h>

#include "core/errors.h"
#include "tests/trace_builder.h"

namespace memplan {
namespace {

TEST(TraceFile, RoundTrips) {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    Trace trace = random_trace(seed, 200);
    trace.gpu = "h100-80gb";
    trace.properties = {{"allocator", "max_split_size_mb:64"}};
    trace.assumptions = {"one", ""};
    trace.op_counts = {1, 2, 3};
    EXPECT_EQ(decode_trace(encode_trace(trace)), trace);
  }
}

TEST(TraceFile, RefusesEveryTruncationAndFlippedBit) {
  const std::string data = encode_trace(random_trace(0, 30));
  for (std::size_t i = 0; i < data.size(); ++i) {
    EXPECT_THROW(decode_trace(data.substr(0, i)), BadInput);
    std::string damaged = data;
    damaged[i] = static_cast<char>(damaged[i] ^ 4);
    EXPECT_THROW(decode_trace(damaged), BadInput);
  }
}

TEST(TraceFile, RefusesImpossibleContentsWithAGoodChecksum) {
  const std::vector<void (*)(Trace&)> faults{
      [](Trace& t) { t.events.push_back({EventKind::kFree, 0, 9999}); },
      [](Trace& t) { t.events.push_back(t.events.front()); },
      [](Trace& t) { t.allocations[0].upper_bytes = 0; },
      [](Trace& t) { t.allocations[0].site = 9999; },
      [](Trace& t) { t.sites[0].op = 9999; },
      [](Trace& t) { t.allocations.emplace_back(); },
  };
  for (const auto fault : faults) {
    Trace trace = random_trace(0, 30);
    fault(trace);
    EXPECT_THROW(decode_trace(encode_trace(trace)), BadInput);
  }
}

}  // namespace
}  // namespace memplan
