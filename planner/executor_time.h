// Seconds that the executor takes on the reference host, fitted to the steps of
// bench/planned_jobs.py. They slow a step only where the host cannot stay ahead of the GPU.
#pragma once

namespace memplan::planner::python {

inline constexpr double kFollowOp = 1.5e-6;          // to follow one op of the forward pass
inline constexpr double kSave = 24e-6;               // to take over one saved tensor
inline constexpr double kUnpack = 1.5e-6;            // to hand it to the backward pass
inline constexpr double kPrepareRecompute = 2.3e-6;  // to note how to make one value again
inline constexpr double kRecompute = 1.3e-6;         // to make it again
inline constexpr double kReplayShare = 0.078;        // and this share of its first launch's time
inline constexpr double kOffload = 100e-6;           // to send one activation away, or to fetch it
inline constexpr double kCopy = 59e-6;               // to start one copy
inline constexpr double kUpdateChunk = 630e-6;       // to update a chunk
inline constexpr double kUpdateTensor = 37e-6;       // and for each tensor in it
// and this share of what an optimizer that is not fused takes for those tensors with no plan
inline constexpr double kUnfusedShare = 0.56;
inline constexpr double kPageWeight = 220e-6;  // to use one weight on the host, in each pass

}  // namespace memplan::planner::python
