#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>
#include <string_view>

#include "ops/probe/torch_values.h"

// The parts of the takeover, each done once by start().
namespace memplan::tracer {

void install_runtime();
void install_ddp_timer();
void install_attention_choice();
void install_recurrent_kernels();
void install_storage_kernels();
void install_value_kernels();
void install_hollow_host_kernels();
// After the hand-written kernels above: it serves each CUDA op that they do not.
void install_generic_kernels();
void install_custom_op_watch();

using BoxedKernel =
    std::function<void(const c10::OperatorHandle&, c10::DispatchKeySet, c10::Stack*)>;

// Replaces an op's kernel for good.
void override_kernel(const c10::OperatorHandle& op, c10::DispatchKey key, BoxedKernel kernel);
// The same at the CUDA key, for those of `names` that this torch has.
void override_kernels(std::initializer_list<std::string_view> names, const BoxedKernel& kernel);
bool is_overridden(const c10::OperatorHandle& op);

}  // namespace memplan::tracer
