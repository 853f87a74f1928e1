#pragma once

#include <ATen/core/Tensor.h>

// Large weights on the CPU are "hollow": ops that would fill or convert them are skipped, so their
// pages are never touched. They read as zeros, or as the file that they map.
namespace memplan::tracer {

// Makes a large CPU tensor hollow, if it is so already or fills its storage. Returns whether it is.
bool make_hollow(const at::Tensor& tensor);

// Marks a storage that maps a file, and every storage that is a slice of it.
void mark_file_backed(c10::StorageImpl& storage);

}  // namespace memplan::tracer
