// Decides which backend scaled_dot_product_attention would use on the target GPU.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "ops/attention_backend.h"

namespace memplan::tracer {

AttentionCall describe_attention(const at::Tensor& query, const at::Tensor& key,
                                 const at::Tensor& value, const std::optional<at::Tensor>& mask,
                                 double dropout, bool causal, bool grouped_query);

// The compiler asks with symbolic shapes. Their present values are read inside this function, which
// must keep the compiler from specialising its graph on them.
using WithoutGuards = std::function<void(const std::function<void()>&)>;
void read_symbols_within(WithoutGuards scope);

// Whether the backend is switched on, and can run the call on the target.
bool is_usable(AttentionBackend backend, const AttentionCall& call);

}  // namespace memplan::tracer
