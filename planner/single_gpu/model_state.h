// The options for a model's state: where each chunk's weights, gradients and optimizer state live,
// and what updates them.
#pragma once

#include "planner/single_gpu/costs.h"
#include "planner/single_gpu/habits.h"
#include "planner/single_gpu/packing.h"

namespace memplan::planner {

// The settings that all chunks share.
struct StateMode {
  bool in_backward = false;  // each chunk is updated as soon as its gradients are complete
  bool streams = false;      // some optimizer state or gradients may live on the host
  int slots = 0;             // on the GPU, for the chunks whose weights live on the host
  bool fused = false;        // the update uses a fused optimizer
  bool cpu_updates = false;  // the CPU may update chunks
  bool moves_gradients = true;
};

enum class Updater : std::uint8_t {
  kGpu,
  kCpu,
  // On the CPU, and step() does not wait for it. The next forward pass waits, when it reaches the
  // chunk.
  kCpuOverlapped,
};

struct ChunkOption {
  bool weights_on_host = false;
  bool gradients_on_host = false;
  bool state_on_host = false;
  Updater updater = Updater::kGpu;
  Cost cost;
  double update_host_seconds = 0;  // to launch its update and start its copies

  [[nodiscard]] bool cpu_update() const { return updater != Updater::kGpu; }
};

// How long one chunk's update takes on each processor.
struct UpdateSeconds {
  double device = 0;
  double cpu = 0;
};

UpdateSeconds update_seconds(const Step& step, const Packing& packing, const Chunk& chunk,
                             const StateMode& mode);
// The copies that the script's own passes over a gradient on the host take, such as clipping.
// Nothing overlaps them.
double gradient_pass_seconds(const Step& step, const Chunk& chunk, const Habits& habits);

// The options that the mode allows for `packing.chunks[index]`. The first keeps all on the GPU.
std::vector<ChunkOption> chunk_options(const Step& step, const Packing& packing, std::size_t index,
                                       const StateMode& mode, const Habits& habits);
// The memory that the mode takes whatever the chunks' options are: the slots, and room for the
// state and gradients that are on their way to or from the host.
Cost shared_cost(const Step& step, const Packing& packing, const StateMode& mode);
// The trace's own allocations, less those that chunk_options accounts for.
std::vector<Hold> holds_besides_state(const Step& step, const Packing& packing);

}  // namespace memplan::planner
