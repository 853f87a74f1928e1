#pragma once

#include "planner/single_gpu/costs.h"

namespace memplan::planner {

// What the trace shows the script to do with its parameters and gradients.
struct Habits {
  bool leaves_gradients_alone =
      true;  // between the backward pass and the update, and the weights too
  bool leaves_weights_alone = true;  // outside the forward and backward passes and the update
  double gradient_passes = 0;        // how often a step goes over each gradient besides those
};

Habits habits_of(const Step& step);

struct Chunk {
  std::vector<std::size_t> parameters;  // of the survey
  Bytes pageable = 0;  // weights that a slot can hold; none if one is too large for it
  Bytes trained = 0;
  Bytes state = 0;
  std::int64_t trained_elements = 0;
  std::int64_t needed_at = 0;  // when the forward pass first uses it
  std::int64_t ready_at = -1;  // when its gradients are first complete
  bool oversize = false;
};

struct Packing {
  Bytes chunk_bytes = 0;
  std::vector<Chunk> chunks;
};

// In the order of first use, at the size that wastes least. A few very large tensors stand alone.
Packing pack(const Step& step);

// What holds for every chunk.
struct StateMode {
  bool in_backward = false;  // each chunk is updated as soon as its gradients are complete
  bool streams = false;      // some optimizer state or gradients may live on the host
  int slots = 0;             // for weights that live on the host
  bool fused = false;
  bool cpu_updates = false;
};

enum class Updater : std::uint8_t {
  kGpu,
  kCpu,
  kCpuOverlapped,  // step() does not wait: the next forward pass does, when it reaches the chunk
};

struct ChunkOption {
  bool weights_on_host = false;
  bool gradients_on_host = false;
  bool state_on_host = false;
  Updater updater = Updater::kGpu;
  Cost cost;

  [[nodiscard]] bool cpu_update() const { return updater != Updater::kGpu; }
};

// The first option keeps everything on the GPU.
std::vector<ChunkOption> chunk_options(const Step& step, const Packing& packing, std::size_t index,
                                       const StateMode& mode, const Habits& habits);
// The slots, and the room for what is on its way.
Cost shared_cost(const Step& step, const Packing& packing, const StateMode& mode);
// The trace's own allocations, less those that chunk_options accounts for.
std::vector<Hold> holds_besides_state(const Step& step, const Packing& packing);

}  // namespace memplan::planner
