#include "memory/history.h"

#include <gtest/gtest.h>

#include "core/trace_file.h"
#include "memory/diagnosis.h"
#include "memory/growth.h"
#include "memory/prediction.h"
#include "memory/step_inference.h"
#include "tests/trace_builder.h"

namespace memplan {
namespace {

// What the real allocator would record of the trace, if the model were it.
History record(const Trace& trace, const ReplayOptions& options) {
  const Placement placed = place(trace, options);
  History history;
  auto change = placed.segments.begin();
  for (std::size_t i = 0; i < trace.events.size(); ++i) {
    for (; change != placed.segments.end() && change->event == i; ++change) {
      history.entries.push_back(
          {.action = change->expandable ? Action::kSegmentMap : Action::kSegmentAlloc,
           .stream = change->stream,
           .address = change->address,
           .bytes = change->bytes});
    }
    const Event& event = trace.events[i];
    history.entries.push_back(
        {.action = event.kind == EventKind::kAlloc ? Action::kAlloc : Action::kFreeRequested,
         .stream = trace.allocations[event.allocation].stream,
         .address = placed.addresses[event.allocation],
         .bytes = trace.allocations[event.allocation].bytes});
  }
  for (const Segment& segment : address_map_at(trace, placed, trace.events.size()).segments) {
    history.final_segments.push_back(segment.extent);
    for (const PlacedBlock& block : segment.blocks) {
      history.final_blocks.push_back({.stream = segment.extent.stream,
                                      .address = block.address,
                                      .bytes = trace.allocations[block.allocation].bytes});
    }
  }
  return history;
}

TEST(History, ARunReplaysTheSameFromAnyPointOn) {
  for (std::uint64_t seed = 0; seed < 30; ++seed) {
    const Trace whole = random_trace(seed, 400);
    const ReplayOptions options{.config = {.expandable_segments = seed % 2 == 1}};
    History history = record(whole, options);
    auto cut = history.entries.begin() + static_cast<std::ptrdiff_t>(seed * 11);
    while (cut->action != Action::kFreeRequested) ++cut;
    history.entries.erase(history.entries.begin(), cut);
    Trace rest;
    add_history(rest, history);
    EXPECT_EQ(decode_trace(encode_trace(rest)), rest);
    const MemoryStats expected = replay(whole, options).stats();
    const MemoryStats found = replay(rest, options).stats();
    EXPECT_EQ(found.reserved.peak, expected.reserved.peak) << seed;
    EXPECT_EQ(found.allocated.current, expected.allocated.current) << seed;
  }
}

TEST(History, NonsenseStillGivesAValidTraceThatEveryReaderSurvives) {
  for (std::uint64_t seed = 0; seed < 150; ++seed) {
    std::mt19937_64 random(seed);
    const auto pick = [&](Bytes unit) {
      return static_cast<Bytes>(random() % 40) * unit + static_cast<Bytes>(random() % 8 / 7);
    };
    const auto entry = [&] {
      return HistoryEntry{.action = static_cast<Action>(random() % 8),
                          .stream = static_cast<StreamId>(random() % 2),
                          .pool = static_cast<std::uint32_t>(random() % 8 / 7),
                          .site = static_cast<SiteId>(random() % 4),
                          .loop_line = static_cast<TextId>(random() % 3),
                          .address = pick(4 * kMiB),
                          .bytes = pick(random() % 2 == 0 ? kMiB : 512)};
    };
    Trace trace;
    trace.sites = {
        {}, {.phase = Phase::kForward}, {.phase = Phase::kBackward}, {.phase = Phase::kOptimizer}};
    History history;
    for (int i = 0; i < 8; ++i) {
      history.final_blocks.push_back(entry());
      history.final_segments.push_back({.address = pick(4 * kMiB),
                                        .bytes = pick(kMiB),
                                        .small = i == 3,
                                        .expandable = seed % 3 == 0});
    }
    std::generate_n(std::back_inserter(history.entries), random() % 120, entry);
    add_history(trace, history);
    infer_categories(trace);
    const Diagnosis found = diagnose(trace, trace.recorded, recorded_failure(trace).value_or(0));
    for (const Segment& segment : found.held_open)
      EXPECT_LE(segment.largest_hole(), segment.free_bytes());
    const ReplayOptions options{.config = {.expandable_segments = seed % 3 == 0},
                                .cap = 300 * kMiB};
    EXPECT_GE(what_ifs(trace, options, "").size(), 6);
    const MemoryStats stats = predict(trace, options.config, {.budget = options.cap}).stats;
    EXPECT_LE(stats.allocated.peak, stats.reserved.peak);
    if (const auto growth = find_growth(trace, trace.events.size())) {
      EXPECT_GT(failing_step(trace, *growth, options), 0);
    }
  }
}

}  // namespace
}  // namespace memplan
