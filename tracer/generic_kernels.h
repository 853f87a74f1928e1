// The list of ops that the virtual device has to serve.
#pragma once

#include <span>
#include <string_view>

namespace memplan::tracer {

// The ATen ops that have a CUDA kernel of their own in a CUDA build of this torch.
std::span<const std::string_view> cuda_op_names();

}  // namespace memplan::tracer
