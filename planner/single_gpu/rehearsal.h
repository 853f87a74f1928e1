// Acts out a step under a plan, as the executor would run it, to find how long it takes. Unlike the
// lanes of choices.h, it sees each wait: of the GPU for the host or a copy, and of the host for the
// GPU or the CPU's updates. The step starts with all of them idle.
#pragma once

#include <span>

#include "planner/pace.h"
#include "planner/single_gpu/activations.h"
#include "planner/single_gpu/model_state.h"

namespace memplan::planner {

struct Timing {
  double seconds = 0;
  double waiting_for_host = 0;  // the part of that for which the GPU has nothing launched
  double host_work = 0;         // what the host spends on launches, whether the GPU waits or not

  // The least that the step takes while other work slows the host.
  [[nodiscard]] double on_busy_host() const;
  // The mean of that and `seconds`. Of two plans that keep the GPU equally busy, this prefers the
  // one that leaves the host time to spare.
  [[nodiscard]] double cautious_seconds() const;
};

class Rehearsal {
 public:
  // The arguments must outlive it. `sections` gives only the order of the sections and their runs.
  Rehearsal(const Step& step, const std::vector<SectionOptions>& sections, const Packing& packing,
            const Habits& habits, std::optional<StateMode> mode);

  // With an option for each section, and under a mode for each chunk.
  [[nodiscard]] Timing time(std::span<const SectionOption* const> sections,
                            std::span<const ChunkOption* const> chunks) const;

 private:
  class Walk;

  enum class Moment : std::uint8_t {
    kSectionBegins,
    kSectionEnds,
    kSectionsBackward,
    kWeightsUsed,
    kGradientsReady,
    kUpdateBegins,
  };

  // A moment at which the plan may act, and the script's own work before it.
  struct Point {
    std::int64_t event = 0;
    Moment moment = Moment::kUpdateBegins;
    std::size_t index = 0;  // of the run or the chunk
    double uses = 0;        // how many ops in a row use the chunk's weights
    Stretch before{};
  };

  struct Run {
    const SectionRun* surveyed = nullptr;
    std::size_t section = 0;
    std::size_t number = 0;  // among its section's runs
    PassSeconds following;   // what the executor takes to follow its ops
  };

  void add_runs(const std::vector<SectionOptions>& sections);
  void add_chunks();

  const Step& step_;
  const Packing& packing_;
  const Habits& habits_;
  std::optional<StateMode> mode_;
  std::vector<Point> points_;
  std::vector<Run> runs_;
  std::vector<std::size_t> update_order_;  // the chunks that have gradients
  std::vector<UpdateSeconds> updates_;     // by chunk
  Stretch last_;                           // the script's own update, if the plan leaves it alone
};

// The step's time with these choices for the sections, and the model's state left alone.
double seconds_with(const Trace& trace, const Survey& survey, const GpuProfile& gpu,
                    const std::map<std::string, SectionChoice>& choices);

}  // namespace memplan::planner
