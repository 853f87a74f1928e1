// Packs a model's parameters into chunks. A chunk's parameters move between the GPU and the host
// together, and are updated together. A slot is room on the GPU for one chunk's weights.
#pragma once

#include <unordered_map>

#include "planner/single_gpu/step.h"

namespace memplan::planner {

struct Chunk {
  std::vector<std::size_t> parameters;  // indices into Survey::parameters
  Bytes filled = 0;                     // by the weights that count towards its size
  Bytes pageable = 0;  // the weights that may live on the host; 0 if the chunk is oversize
  Bytes trained = 0;   // the weights that get gradients, and so the size of those gradients
  Bytes state = 0;     // the optimizer's state
  std::int64_t trained_elements = 0;
  std::int64_t ready_at = -1;  // the event at which its gradients are first complete
  bool oversize = false;       // it is one tensor that is too large for a slot
};

struct Packing {
  Bytes chunk_bytes = 0;  // the size of a slot
  std::vector<Chunk> chunks;
  // For the allocation of each weight that may live on the host.
  std::unordered_map<AllocationId, std::size_t> pageable_chunk_of{};
};

// Chunks are made large enough that about this many hold all the weights. Many save the most
// memory, and few save the host's time, of which each chunk's update takes some.
inline constexpr Bytes kManyChunks = 64;
inline constexpr Bytes kFewChunks = 10;

// Packs the parameters in the order of their first use, at the size of chunk that wastes least. A
// few very large tensors get an oversize chunk each. The survey must have a parameter.
Packing pack(const Step& step, Bytes chunks_aimed_at = kManyChunks);

}  // namespace memplan::planner
