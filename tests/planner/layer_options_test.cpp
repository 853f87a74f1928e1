#include "planner/parallel/layer_options.h"

#include <gtest/gtest.h>

#include <utility>

#include "planner/single_gpu/activations.h"
#include "tests/planner/toy_job.h"

namespace memplan::planner {
namespace {

// The first layer of the job's last step. By default, the host has time to spare.
LayerGraph first_layer(const ToyJob& job, std::size_t layers, PassSeconds idle = {1, 1}) {
  const SectionRun& run = job.survey.runs[job.survey.runs.size() - layers];
  RunPrices prices = prices_of(run, Timeline(job.trace()));
  prices.cover_seconds = 2.05e-3;
  return {run, prices, idle};
}

TEST(LayerOptions, AChoiceCostsWhatItDoesInAPlanForOneGpu) {
  const ToyJob job;
  const LayerGraph graph = first_layer(job, 4);
  const std::vector<SectionOptions> sections = activation_options(job.step());
  for (const SectionOption& option : sections.at(0).options) {
    const Relief relief = graph.relief_of({option.recompute, option.offload}, job.gpu);
    EXPECT_EQ(relief.saving, option.recomputed_bytes + option.offloaded_bytes);
    EXPECT_EQ(relief.host, option.offloaded_bytes);
    EXPECT_NEAR(relief.seconds, option.recompute_seconds + option.stall_seconds, 1e-12);
  }
}

TEST(LayerOptions, ABusyHostMakesAChoiceDearer) {
  const ToyJob job;
  const double with_idle_host = first_layer(job, 4).relief_of({{"gelu"}, {}}, job.gpu).seconds;
  const LayerGraph graph = first_layer(job, 4, {});
  EXPECT_GT(graph.relief_of({{"gelu"}, {}}, job.gpu).seconds, with_idle_host);
  EXPECT_EQ(graph.relief_of({}, job.gpu).seconds, 0);
}

TEST(LayerOptions, ARecomputedValueComesBackOnlyWhenItIsAskedFor) {
  // A chain of four ops, each of which saves its operand.
  SectionRun run{.name = "chain", .ops = {}, .values = {{.key = "input", .saved = true}}};
  for (int i = 0; const char* key : {"a", "b", "c", "d"}) {
    run.ops.push_back({key, {i}, -1, true});
    run.values.push_back({.key = key, .producer = i, .saved = i < 3});
    ++i;
  }
  const LayerGraph graph(run, {std::vector<Bytes>(5, kMiB), std::vector(4, 1e-5)}, {1, 1});
  EXPECT_EQ(graph.relief_of({{"a", "c"}, {}}, toy_gpu()).deferred, kMiB);
  EXPECT_EQ(graph.relief_of({{"a", "b", "c"}, {}}, toy_gpu()).deferred, 0);
}

TEST(LayerOptions, EachOfTheBestChoicesSavesMoreAndTakesLonger) {
  for (std::uint64_t seed = 0; seed < 30; ++seed) {
    const ToyScript script = random_toy_script(seed);
    const ToyJob job(script);
    const LayerGraph graph = first_layer(job, script.layers.size());
    Relief last;
    for (const SectionChoice& choice : graph.best_choices(job.gpu)) {
      const Relief before = std::exchange(last, graph.relief_of(choice, job.gpu));
      EXPECT_GT(last.saving, before.saving) << seed;
      EXPECT_GT(last.seconds, before.seconds) << seed;
    }
    EXPECT_GT(last.saving, 0) << seed;
  }
}

}  // namespace
}  // namespace memplan::planner
