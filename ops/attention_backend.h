// Which backends of scaled_dot_product_attention can run a call, by the rules in PyTorch's
// sdp_utils.cpp.
#pragma once

#include <cstdint>

#include "ops/target.h"
#include "ops/tensor_spec.h"

namespace memplan {

// Numbered as at::SDPBackend is.
enum class AttentionBackend : std::uint8_t { kMath = 0, kFlash = 1, kEfficient = 2, kCudnn = 3 };

// A call of scaled_dot_product_attention on dense tensors.
struct AttentionCall {
  TensorSpec query;
  TensorSpec key;
  TensorSpec value;
  TensorSpec mask{};
  double dropout = 0;
  bool causal = false;
  bool grouped_query = false;
  bool needs_grad = false;
  bool mask_needs_grad = false;
  bool strictly_deterministic = false;
};

// Whether PyTorch lets `backend` run this call on the target.
bool can_run(AttentionBackend backend, const AttentionCall& call, const Target& target);

}  // namespace memplan
