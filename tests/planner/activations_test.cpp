#include "planner/single_gpu/activations.h"

#include <gtest/gtest.h>

#include <stdexcept>

#include "tests/planner/toy_job.h"

namespace memplan::planner {
namespace {

using KeySet = std::set<std::string>;

std::set<KeySet> recomputations(const SectionOptions& section) {
  std::set<KeySet> all;
  for (const SectionOption& option : section.options) all.insert(option.recompute);
  return all;
}

SectionOption option_with(const SectionOptions& section, const KeySet& recompute,
                          const KeySet& offload) {
  for (const SectionOption& option : section.options) {
    if (option.recompute == recompute && option.offload == offload) return option;
  }
  throw std::out_of_range("the section has no such option");
}

Bytes held_at(const SectionOption& option, std::int64_t event) {
  Bytes sum = 0;
  for (const Hold& hold : option.cost.holds)
    sum += hold.begin <= event && event < hold.end ? hold.bytes : 0;
  return sum;
}

TEST(Activations, TheFirstOptionKeepsEverythingAndTakesNoTime) {
  const ToyJob job;
  const std::vector<SectionOptions> sections = activation_options(job.step());
  ASSERT_EQ(sections.size(), 4);
  EXPECT_EQ(sections[2].name, "layer2");
  const SectionOption& first = sections[0].options.at(0);
  EXPECT_TRUE(first.recompute.empty() && first.offload.empty());
  EXPECT_EQ(first.cost.load.step_seconds(), 0);
  EXPECT_EQ(held_at(first, job.survey.runs.back().end), 72 * kMiB);
  EXPECT_EQ(held_at(first, job.step().update_begin), 0);
}

TEST(Activations, TheCheapOpIsRecomputedBeforeTheProduct) {
  const ToyJob job;
  const SectionOptions section = activation_options(job.step()).at(0);
  EXPECT_EQ(recomputations(section), (std::set{KeySet{}, KeySet{"gelu"}, KeySet{"gelu", "up"}}));
  const std::int64_t after_forward = job.survey.runs.back().end;

  const SectionOption cheap = option_with(section, {"gelu"}, {});
  EXPECT_EQ(cheap.recomputed_bytes, 32 * kMiB);
  EXPECT_EQ(held_at(cheap, after_forward), 40 * kMiB);
  EXPECT_NEAR(cheap.recompute_seconds, 50e-6 + 4e-6, 1e-12);

  SectionOption whole = option_with(section, {"gelu", "up"}, {});
  EXPECT_EQ(whole.recomputed_bytes, 64 * kMiB);
  EXPECT_EQ(held_at(whole, after_forward), 8 * kMiB);
  EXPECT_NEAR(whole.cost.load.on(Period::kBackward, Lane::kCompute), 1050e-6 + 8e-6, 1e-12);
}

TEST(Activations, AnOffloadWaitsForWhatTheNextSectionCannotHide) {
  const ToyJob job;
  const std::vector<SectionOptions> sections = activation_options(job.step());
  const KeySet everything{"input", "wide", "activated"};
  constexpr double kSent = 72.0 * kMiB;
  SectionOption first = option_with(sections.front(), {}, everything);
  EXPECT_EQ(first.cost.host_bytes, 72 * kMiB);
  EXPECT_EQ(held_at(first, job.survey.runs.back().end), 0);
  EXPECT_DOUBLE_EQ(first.cost.load.on(Period::kForward, Lane::kToHost), kSent / 10e9);
  EXPECT_DOUBLE_EQ(first.cost.load.on(Period::kBackward, Lane::kToDevice), kSent / 20e9);
  // The next layer runs for 2.05 ms, and its backward pass hides the whole way back.
  EXPECT_NEAR(first.stall_seconds, kSent / 8.5e9 - 2.05e-3 + 3 * 20e-6, 1e-12);
  // Nothing follows the last layer.
  EXPECT_NEAR(option_with(sections.back(), {}, everything).stall_seconds,
              kSent / 8.5e9 + kSent / 20e9 + 3 * 20e-6, 1e-12);
}

TEST(Activations, MicroBatchesShareTheirMemoryOnTheHost) {
  const ToyJob job({.micro_batches = 3});
  const SectionOption option =
      option_with(activation_options(job.step()).at(0), {"gelu", "up"}, {"input"});
  EXPECT_EQ(option.offloaded_bytes, 24 * kMiB);
  EXPECT_EQ(option.cost.host_bytes, 8 * kMiB);
}

TEST(Activations, SmallValuesAreNeverOffloaded) {
  const ToyJob job({.layers = {{.input = 32 * kKiB}}});
  const SectionOptions section = activation_options(job.step()).at(0);
  KeySet offloaded;
  for (const SectionOption& option : section.options)
    offloaded.insert(option.offload.begin(), option.offload.end());
  EXPECT_EQ(offloaded, (KeySet{"activated", "wide"}));
}

TEST(Activations, AValueThatALaterSectionSavesIsNotRecomputed) {
  ToyJob job;
  for (SectionRun& run : job.survey.runs) run.values[2].escapes = true;
  EXPECT_EQ(recomputations(activation_options(job.step()).at(0)),
            (std::set{KeySet{}, KeySet{"up"}}));
}

TEST(Activations, AnInPlaceOpIsRecomputedOnlyWithTheOpThatMadeItsTarget) {
  ToyJob job;
  for (SectionRun& run : job.survey.runs) {
    run.values[1].saved = false;
    run.values[1].overwritten = true;
    run.ops[1].target = 1;
  }
  EXPECT_EQ(recomputations(activation_options(job.step()).at(0)),
            (std::set{KeySet{}, KeySet{"gelu", "up"}}));
}

TEST(Activations, OnlyRecomputableOpsAreRecomputedAndEverySavedByteIsAccountedFor) {
  for (std::uint64_t seed = 0; seed < 30; ++seed) {
    ToyScript script = random_toy_script(seed);
    script.micro_batches = 1;
    const ToyJob job(script);
    const std::vector<SectionOptions> sections = activation_options(job.step());
    ASSERT_EQ(sections.size(), script.layers.size());
    for (std::size_t i = 0; i < sections.size(); ++i) {
      const ToyLayer& layer = script.layers[i];
      for (const SectionOption& option : sections[i].options) {
        EXPECT_TRUE(layer.can_repeat_up || !option.recompute.contains("up")) << seed;
        EXPECT_TRUE(layer.can_repeat_gelu || !option.recompute.contains("gelu")) << seed;
        // The last two sections' offloads are on their way out or back between the passes.
        if (i + 2 >= sections.size() && !option.offload.empty()) continue;
        const Bytes held = held_at(option, job.survey.runs.back().end);
        EXPECT_EQ(held + option.recomputed_bytes + option.offloaded_bytes, 9 * layer.input) << seed;
      }
    }
  }
}

}  // namespace
}  // namespace memplan::planner
