// Keeps a traced model's weights from using host memory. Large weights on the CPU are "hollow": ops
// that would fill or convert them are skipped, so their pages are never touched. They read as
// zeros, or as the file that they map.
#pragma once

#include <ATen/core/Tensor.h>

namespace memplan::tracer {

// Makes a CPU tensor hollow if it is large and fills its storage, which discards its contents.
// Returns whether it is hollow now.
bool make_hollow(const at::Tensor& tensor);

// Between a call with true and one with false, every large float tensor on the CPU counts as a
// weight, and so does a slice of a flat buffer. That is for libraries that offload a model's state.
void hold_state_on_host(bool begins);

// Marks a storage that maps a file, and every storage that is a slice of it.
void mark_file_backed(c10::StorageImpl& storage);

}  // namespace memplan::tracer
