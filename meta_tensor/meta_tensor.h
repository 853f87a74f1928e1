// Measures the memory of single ops in the caller's own process, without the virtual device.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>

#include "ops/footprint_model.h"

namespace memplan {

// A tensor with metadata and no data. Torch ops on it give the right shapes, and allocate and free
// in a model of the GPU's allocator. It takes no part in autograd, and cuBLAS's persistent
// workspaces are not counted.
class MetaTensor : public at::Tensor {
 public:
  // The same sizes, strides and dtype, over a storage as large as the tensor's.
  explicit MetaTensor(const at::Tensor& tensor);

  // As torch.cuda.memory_allocated, max_memory_allocated and reset_peak_memory_stats would be.
  static Bytes current_memory();
  static Bytes current_peak_memory();
  static void reset_peak_memory();

  // The default is an H100, with footprints from rules and none from measurements.
  // `find_measurement` is asked once for each signature.
  static void configure(const GpuProfile& gpu, MeasurementLookup find_measurement = {});

  // Maps each call seen so far to its footprint, both as text.
  static std::map<std::string, std::string> cached_calls();
};

// While one is alive, new tensors on the meta device are MetaTensors.
class MetaTensorScope {
  c10::impl::IncludeDispatchKeyGuard guard_{c10::DispatchKey::TESTING_ONLY_GenericWrapper};

 public:
  MetaTensorScope();
};

}  // namespace memplan
