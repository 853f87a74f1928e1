#pragma once

#include <ATen/core/TensorBase.h>

#include <string>
#include <string_view>

#include "core/trace.h"
#include "ops/footprint_model.h"

// Gives the process one CUDA device whose tensors hold no data, and records what they allocate.
// The takeover cannot be undone: trace in a process of its own, before any backward pass.
namespace memplan::tracer {

// Which indices top-k, argmax and sort give for values that are not known.
enum class Routing : std::uint8_t {
  kBalanced,  // every index equally often
  kWorst,     // the same ones in every row
};

struct Options {
  GpuProfile gpu = find_gpu("h100");
  Routing routing = Routing::kBalanced;
  MeasurementLookup find_measurement{};
  int cudnn = 0;  // the installed version; 0 stands for the one that this torch release ships with
};

TorchVersion torch_version();

// Starts a new trace, taking over the device on first use. Older tensors are not part of it.
void start(const Options& options = {});

// The trace so far.
Trace snapshot();

// Says what a device tensor's memory is for, over its whole life. Other tensors are ignored.
void label(const at::TensorBase& tensor, Category category, std::string_view name = {});

// Bracket an optimizer's update. end_step() also ends the training step.
void begin_update();
void end_update();
void end_step();

}  // namespace memplan::tracer
