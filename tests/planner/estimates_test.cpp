#include "planner/estimates.h"

#include <gtest/gtest.h>

#include "core/errors.h"
#include "tests/trace_builder.h"

namespace memplan::planner {
namespace {

TEST(Estimates, AModuleIncludesItsChildrenAndCountsAParameterOnce) {
  TraceBuilder builder;
  Trace& trace = builder.trace;
  trace.texts = {"", "net.inner", "weight"};
  const AllocationId weight =
      builder.allocate({.bytes = 100, .name = 2, .category = Category::kParameter});
  const auto run = [&](Phase phase, Bytes bytes) {
    trace.operands.push_back(weight);
    trace.ops.push_back({trace.events.size(), static_cast<SiteId>(trace.sites.size()),
                         static_cast<std::uint32_t>(trace.operands.size()), 7, 1000});
    const AllocationId id = builder.allocate({.bytes = bytes}, phase);
    trace.sites.back().module = 1;
    return id;
  };
  builder.free(run(Phase::kForward, 30));
  const AllocationId saved = run(Phase::kForward, 50);
  builder.free(run(Phase::kBackward, 20));
  builder.free(saved);
  EXPECT_THROW(estimate(trace), BadInput);
  builder.mark(EventKind::kStepEnd);

  const Estimates found = estimate(trace);
  ASSERT_EQ(found.modules.size(), 2);
  const auto& [name, net] = found.modules[0];
  EXPECT_EQ(name, "net");
  EXPECT_EQ(std::tuple(net.parameter_bytes, net.saved_bytes, net.temporary_bytes, net.flops),
            std::tuple(100, 50, 30, 21));
  EXPECT_DOUBLE_EQ(net.forward_seconds, 2e-6);
  EXPECT_EQ(found.ops.at(1).second.saved_bytes, 50);
  EXPECT_EQ(found.parameter_order.at(0).first, "weight");
}

}  // namespace
}  // namespace memplan::planner
