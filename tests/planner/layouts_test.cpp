#include "planner/parallel/layouts.h"

#include <gtest/gtest.h>

#include <random>
#include <utility>

namespace memplan::planner {
namespace {

Workload random_workload(std::mt19937_64& random, std::size_t layers) {
  const auto draw = [&](double most) {
    return std::uniform_real_distribution(most / 4, most)(random);
  };
  const auto part = [&] {
    const double weights = draw(1e9);
    return Part{weights, weights, draw(2e9), 2e8, 2e8 + weights, draw(4e-3), draw(8e-3)};
  };
  Variant variant{.hidden = 3e7, .embedding = {1e9, 1e9}, .layers = {}, .head = part()};
  std::generate_n(std::back_inserter(variant.layers), layers, part);
  variant.options.clear();
  for (Part& layer : variant.layers) {
    layer.kind = variant.options.size();
    const Relief whole{.saving = layer.saved - variant.hidden, .seconds = layer.forward_seconds};
    variant.options.push_back({{{.saving = 2e8, .seconds = 5e-5}}, {whole, true, true}});
  }
  return {{variant}, {2, 1, 1e-11, 1e-9}, {8, 3e11, 5e10, 5e10}, 64};
}

TEST(Layouts, StagesCoverTheLayersAndMoreMemoryIsNeverSlower) {
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    std::mt19937_64 random(seed);
    const Workload workload = random_workload(random, 4 + random() % 20);
    const Degrees degrees{1 << random() % 2, 1 << random() % 3, 1, 1 << random() % 3};
    double last = 1e9;
    for (const double limit : {5e9, 1e10, 2e10, 4e10, 8e10, 1e12}) {
      const Layout layout = best_layout(workload, degrees, limit).value();
      std::int64_t next = 0;
      for (auto options = layout.options.begin(); const StageChoice& stage : layout.stages) {
        EXPECT_EQ(std::exchange(next, stage.end), stage.first);
        EXPECT_EQ(std::ssize(*options++), stage.end - stage.first);
      }
      EXPECT_EQ(next, std::ssize(workload.variants[0].layers));
      EXPECT_EQ(
          degrees.dp * degrees.shard * layout.schedule.micro_batches * layout.schedule.accumulation,
          64);
      if (layout.peak > limit) continue;
      // Boundaries are chosen to speed up the slowest stage, which is not quite the same as the
      // whole step, so a little more memory can cost a little time.
      EXPECT_LE(layout.seconds, std::exchange(last, layout.seconds) * 1.02) << seed;
    }
    EXPECT_LT(last, 1e9);
  }
}

TEST(Layouts, TheBoundaryIsTheBestOfAll) {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    std::mt19937_64 random(seed);
    const Workload workload = random_workload(random, 9);
    const Layout layout = best_layout(workload, {.pp = 2}, 1e13).value();
    StageModel model(workload.variants[0], workload.variants[0].layers, workload.optimizer,
                     workload.cluster, {.pp = 2});
    model.set_schedule(layout.schedule);
    for (std::int64_t cut = 1; cut < 9; ++cut) {
      EXPECT_LE(
          std::max(layout.stages[0].seconds, layout.stages[1].seconds),
          1.002 * std::max(model.price(0, {0, cut}).seconds, model.price(1, {cut, 9}).seconds));
    }
  }
}

TEST(Layouts, PassingOverCandidatesLosesNoFasterLayout) {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    std::mt19937_64 random(seed);
    Workload workload = random_workload(random, 16 + random() % 9);
    const Degrees degrees{1, 1 << random() % 3, 1, 1 << random() % 3};
    double fastest = 1e9;
    for (const std::int64_t interleave : {1, 2, 4}) {
      for (const std::int64_t zero : {1, 2, 3}) {
        workload.interleaves = {interleave};
        workload.zero_stages = {zero};
        const auto found = best_layout(workload, degrees, 6e10);
        if (found && found->peak <= 6e10) fastest = std::min(fastest, found->seconds);
      }
    }
    workload.interleaves = {1, 2, 4};
    workload.zero_stages = {1, 2, 3};
    EXPECT_LE(best_layout(workload, degrees, 6e10)->seconds, fastest * 1.001) << seed;
    EXPECT_FALSE(best_layout(workload, degrees, 6e10, fastest * 0.9));
  }
}

TEST(Layouts, ChunksCoverTheLayersAndShortenTheIdleTime) {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    std::mt19937_64 random(seed);
    Workload workload = random_workload(random, 1);
    std::vector<Part>& layers = workload.variants[0].layers;
    layers.assign(64 + random() % 9, Part(layers[0]));
    workload.batch = 4;
    const double plain = best_layout(workload, {.pp = 4}, 1e13)->seconds;
    workload.interleaves = {static_cast<std::int64_t>(2 + random() % 3)};
    const Layout layout = best_layout(workload, {.pp = 4}, 1e13).value();
    std::vector<std::int64_t> by_stage(4);
    for (std::size_t chunk = 0; chunk < layout.chunks.size(); ++chunk) {
      EXPECT_GT(layout.chunks[chunk], 0);
      by_stage[chunk % 4] += layout.chunks[chunk];
    }
    for (std::size_t stage = 0; stage < 4; ++stage)
      EXPECT_EQ(by_stage[stage], layout.stages[stage].end - layout.stages[stage].first);
    EXPECT_EQ(layout.stages.back().end, std::ssize(layers));
    EXPECT_LT(layout.seconds, plain) << seed;
    std::vector<std::vector<Relief>> no_measures(4);
    for (std::size_t stage = 0; stage < 4; ++stage)
      no_measures[stage].resize(static_cast<std::size_t>(by_stage[stage]));
    EXPECT_EQ(stage_peaks(workload, {.pp = 4}, layout.schedule, no_measures)[0],
              layout.stages[0].peak);
  }
}

TEST(Layouts, BuffersCanOutweighSharding) {
  const Variant frozen{.embedding = {}, .layers = {{.weights = 4e9}}, .head = {}};
  const Workload workload{{frozen}, {}, {8, 3e11, 5e10, 5e10}, 2};
  EXPECT_GT(best_layout(workload, {.shard = 2}, 1e13)->peak, best_layout(workload, {}, 1e13)->peak);
  EXPECT_FALSE(best_layout(workload, {.shard = 4}, 1e13));
}

TEST(Cluster, LeavingTheNodeCostsMore) {
  const Cluster cluster{8, 3e11, 5e10, 5e10};
  EXPECT_GT(cluster.pass(1e9, 8, 8), 5 * cluster.pass(1e9, 8, 1));
  EXPECT_EQ(cluster.pass(1e9, 1, 1), 0);
}

}  // namespace
}  // namespace memplan::planner
