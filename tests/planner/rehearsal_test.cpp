#include "planner/single_gpu/rehearsal.h"

#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "planner/single_gpu/traffic.h"
#include "runtime/chunk_store.h"
#include "tests/planner/toy_job.h"

namespace memplan::planner {
namespace {

// The toy GPU takes 20 GB/s in, 10 out and 25 in all, of which copies reach a share.
constexpr double kOneWay = 0.97;
constexpr double kBothWays = 0.89;
constexpr double kRounding = 1e-9;
constexpr Bytes kGB = 1'000'000'000;

TEST(Traffic, CopiesQueueInEachDirectionAndShareALimit) {
  Traffic traffic(toy_gpu());
  EXPECT_NEAR(traffic.fetch(20 * kGB, 0), 1 / kOneWay, kRounding);
  EXPECT_NEAR(traffic.fetch(20 * kGB, 0), 2 / kOneWay, kRounding);
  EXPECT_NEAR(traffic.send(15 * kGB, 0), 55 / (25 * kBothWays), kRounding);
  EXPECT_NEAR(traffic.send(10 * kGB, 10), 10 + 1 / kOneWay, kRounding);
  EXPECT_EQ(traffic.fetch(0, 0.5), 0.5);
}

// The time for a forward and a backward pass over chunks that each take 1 s to load.
double seconds_through_slots(std::size_t chunks, std::size_t slots, double seconds_per_use) {
  std::vector<std::size_t> order(2 * chunks - 1);
  for (std::size_t i = 0; i < order.size(); ++i) order[i] = std::min(i, order.size() - 1 - i);
  Traffic traffic(toy_gpu());
  Slots store(traffic, 20 * kGB, slots, order);
  double now = 0;
  for (const std::size_t chunk : order) now = store.use(chunk, now) + seconds_per_use;
  return now;
}

TEST(Slots, LoadsHideBehindLongWorkAndHoldUpShortWork) {
  EXPECT_DOUBLE_EQ(seconds_through_slots(10, 4, 2), 19 * 2);
  // At each turn, the slots hold the next four chunks already.
  EXPECT_NEAR(seconds_through_slots(10, 4, 0), 2 * (10 - 4) / kOneWay, kRounding);
  EXPECT_EQ(seconds_through_slots(4, 4, 0), 0);
}

TEST(Slots, AChunkThatTheCpuRewritesIsLoadedAfterThat) {
  Traffic traffic(toy_gpu());
  Slots store(traffic, 20 * kGB, 2, {0, 1});
  store.rewrite_on_host(1, 5);
  EXPECT_EQ(store.use(0, 0), 0);
  EXPECT_NEAR(store.use(1, 0), 5 + 1 / kOneWay, kRounding);
}

// The copies that the real store makes in a step, once the steps repeat.
runtime::ChunkStore::Traffic real_traffic(const std::vector<std::size_t>& order, std::size_t slots,
                                          std::size_t first_write) {
  runtime::Device& device = runtime::emulated_device();
  const runtime::Stream stream(device);
  runtime::ChunkStore store(device, kKiB, std::ranges::max(order) + 1,
                            allocate_gpu(device, static_cast<Bytes>(slots) * kKiB));
  store.set_order(order, prefetch_distance(slots));
  runtime::ChunkStore::Traffic before;
  for (int step = 0; step < 3; ++step) {
    before = store.traffic();
    for (std::size_t i = 0; i < order.size(); ++i) {
      store.acquire(order[i], stream);
      store.release(order[i], stream, i >= first_write);
    }
  }
  return {store.traffic().loads - before.loads, store.traffic().write_backs - before.write_backs};
}

TEST(Slots, CopyAsOftenAsTheRealStoreDoes) {
  std::mt19937_64 random(0);
  for (int round = 0; round < 100; ++round) {
    const std::size_t slots = 2 + random() % 3;
    const std::size_t chunks = slots + 1 + random() % 12;
    // A forward pass, and a backward pass that goes back a chunk wherever it recomputes.
    std::vector<std::size_t> order(chunks);
    std::iota(order.begin(), order.end(), 0);
    for (std::size_t chunk = chunks - 2; chunk > 0; --chunk) {
      if (chunk > 1 && random() % 3 == 0) order.push_back(chunk - 1);
      order.push_back(chunk);
    }
    order.erase(std::unique(order.begin(), order.end()), order.end());
    const std::size_t first_write = random() % 2 == 0 ? chunks : order.size();

    // Only the limit on both directions counts, so the time is the number of copies.
    GpuProfile gpu = toy_gpu();
    gpu.to_device_gb_per_second = gpu.to_host_gb_per_second = HUGE_VAL;
    gpu.both_ways_gb_per_second = 1 / kBothWays;
    Traffic traffic(gpu);
    Slots rehearsed(traffic, kGB, slots, order);
    for (std::size_t i = 0; i < order.size(); ++i) {
      rehearsed.use(order[i], 0);
      if (i >= first_write) rehearsed.modify_chunk_in_use();
    }
    const auto [loads, write_backs] = real_traffic(order, slots, first_write);
    // A rehearsal starts idle, so it may differ by the copies that cross the step's bounds.
    EXPECT_NEAR(traffic.idle_at(), static_cast<double>(loads + write_backs), 1 + kRounding)
        << round;
  }
}

// A toy job's step, with every activation kept unless a test picks otherwise.
struct Rehearsed {
  Rehearsed(ToyScript script, StateMode state_mode) : job(std::move(script)), mode(state_mode) {
    for (std::size_t i = 0; i < packing.chunks.size(); ++i)
      options.push_back(chunk_options(step, packing, i, mode, habits));
  }

  [[nodiscard]] double seconds(const Picks& chunk_picks, const Picks& section_picks = {}) const {
    return time(chunk_picks, section_picks).seconds;
  }

  [[nodiscard]] Timing time(const Picks& chunk_picks, const Picks& section_picks = {}) const {
    std::vector<const SectionOption*> picked_sections(sections.size());
    std::vector<const ChunkOption*> chunks(options.size());
    for (std::size_t i = 0; i < sections.size(); ++i)
      picked_sections[i] = &sections[i].options.at(section_picks.empty() ? 0 : section_picks[i]);
    for (std::size_t i = 0; i < options.size(); ++i) chunks[i] = &options[i].at(chunk_picks.at(i));
    return Rehearsal(step, sections, packing, habits, mode).time(picked_sections, chunks);
  }

  ToyJob job;
  StateMode mode;
  Step step = job.step();
  Packing packing = pack(step);
  Habits habits = habits_of(step);
  std::vector<SectionOptions> sections = activation_options(step, packing);
  std::vector<std::vector<ChunkOption>> options;
};

TEST(Rehearsal, StateOnTheHostCostsLessWhenItsChunksAreSpreadOut) {
  // A chunk's state takes 6.7 ms to leave, and a layer's backward pass lasts 4.5 ms.
  const Rehearsed job({.layers = std::vector<ToyLayer>(10, {.weight = 32 * kMiB})},
                      {.in_backward = true, .streams = true});
  const double resident = job.seconds(Picks(10, 0));
  EXPECT_NEAR(job.seconds({0, 0, 1, 0, 0, 1, 0, 0, 1, 0}), resident, 1e-4);
  EXPECT_GT(job.seconds({0, 0, 0, 0, 1, 1, 1, 0, 0, 0}), resident + 4e-3);
}

TEST(Rehearsal, TheStepWaitsForACpuUpdateThatNothingHides) {
  const Rehearsed job({},
                      {.in_backward = true, .streams = true, .fused = true, .cpu_updates = true});
  const double resident = job.seconds({0, 0, 0, 0});
  const double on_cpu = update_seconds(job.step, job.packing, job.packing.chunks[0], job.mode).cpu;
  ASSERT_TRUE(job.options[0].at(2).cpu_update());
  // The first layer's gradients are the last to be ready.
  EXPECT_GT(job.seconds({2, 0, 0, 0}), resident + on_cpu);
  EXPECT_LT(job.seconds({0, 0, 0, 2}), resident);
}

TEST(Rehearsal, PagingCountsAgainstAPlanOnlyWhereTheHostHasLittleTimeToSpare) {
  const auto paged = [](std::int64_t product_nanoseconds) {
    const Rehearsed job({.layers = std::vector<ToyLayer>(
                             8, {.weight = kMiB, .product_nanoseconds = product_nanoseconds})},
                        {.in_backward = true, .streams = true, .slots = 4});
    Picks picks;
    for (const std::vector<ChunkOption>& options : job.options) {
      const auto found = std::ranges::find_if(options, &ChunkOption::weights_on_host);
      picks.push_back(static_cast<std::size_t>(found - options.begin()));
    }
    EXPECT_GT(job.time(picks).host_work, job.time(Picks(picks.size())).host_work);
    return job.time(picks);
  };
  const Timing long_kernels = paged(10'000'000);
  const Timing short_kernels = paged(100'000);
  EXPECT_EQ(long_kernels.cautious_seconds(), long_kernels.seconds);
  EXPECT_GT(short_kernels.cautious_seconds(), 1.1 * short_kernels.seconds);
}

TEST(Rehearsal, NoStepIsShorterThanItsKernelsOrItsCopies) {
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    std::mt19937_64 random(seed);
    const ToyScript script = random_toy_script(seed);
    const Rehearsed job(script, {.in_backward = script.micro_batches == 1 && seed % 2 == 0,
                                 .streams = true,
                                 .slots = 2 + static_cast<int>(seed % 3),
                                 .cpu_updates = true});
    Picks chunks;
    Picks sections;
    double kernels = job.step.timeline.device_seconds(job.step.begin, job.step.update_begin);
    Bytes sent = 0;
    for (const SectionOptions& section : job.sections) {
      const SectionOption& option =
          section.options[sections.emplace_back(random() % section.options.size())];
      sent += option.offloaded_bytes;
      for (const RunWork& run : option.runs) {
        for (const Rerun& rerun : run.reruns) kernels += rerun.kernels.after({-HUGE_VAL, 0}).device;
      }
    }
    for (std::size_t i = 0; i < job.options.size(); ++i) {
      const ChunkOption& option =
          job.options[i][chunks.emplace_back(random() % job.options[i].size())];
      if (option.state_on_host && !option.cpu_update()) sent += job.packing.chunks[i].state;
    }
    const double seconds = job.seconds(chunks, sections);
    EXPECT_GE(seconds, kernels) << seed;
    EXPECT_GE(seconds, static_cast<double>(sent) / 10e9) << seed;
    EXPECT_LT(seconds, 10) << seed;
  }
}

}  // namespace
}  // namespace memplan::planner
