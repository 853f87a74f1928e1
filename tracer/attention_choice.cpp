#include "tracer/attention_choice.h"

#include <ATen/Context.h>
#include <ATen/native/transformers/attention.h>

#include <atomic>

#include "ops/probe/torch_values.h"
#include "tracer/install.h"
#include "tracer/session.h"

namespace memplan::tracer {
namespace {

WithoutGuards& without_guards() {
  static auto* const scope = new WithoutGuards([](const auto& read) { read(); });
  return *scope;
}

TensorSpec present_spec(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides())
    return to_spec(tensor);
  // A size that depends on data has no present value. Any ordinary one picks the same backend.
  constexpr std::int64_t kOrdinary = 1024;
  TensorSpec spec = TensorSpec::contiguous(to_dtype(tensor.scalar_type()), {});
  without_guards()([&] {
    for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
      for (auto [known, symbol] : {std::pair(&spec.sizes, tensor.sym_size(dim)),
                                   std::pair(&spec.strides, tensor.sym_stride(dim))}) {
        known->push_back(symbol.has_hint() ? symbol.guard_int(__FILE__, __LINE__) : kOrdinary);
      }
    }
  });
  return spec;
}

std::int64_t choose(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                    const std::optional<at::Tensor>& mask, double dropout, bool causal,
                    std::optional<double> /*scale*/, bool grouped_query) {
  // PyTorch moves cuDNN to the front at the first call, over any order that was set before it.
  static std::atomic<std::uint32_t> ordered_in{0};
  if (ordered_in.exchange(session().number) != session().number) {
    static bool cudnn_is_first = false;
    const bool was_first = std::exchange(cudnn_is_first, session().target.prefers_cudnn_attention);
    if (cudnn_is_first) {
      at::globalContext().setSDPPriorityOrder({3, 1, 2, 0});
    } else if (was_first) {
      at::globalContext().setSDPPriorityOrder({1, 2, 0, 3});
    }
  }
  const AttentionCall call =
      describe_attention(query, key, value, mask, dropout, causal, grouped_query);
  for (const at::SDPBackend backend : at::globalContext().sDPPriorityOrder()) {
    if (backend == at::SDPBackend::overrideable) continue;
    if (is_usable(static_cast<AttentionBackend>(backend), call))
      return static_cast<std::int64_t>(backend);
  }
  TORCH_CHECK(false,
              "No available kernel: no attention backend that is switched on runs this call on ",
              session().target.gpu.name);
}

}  // namespace

AttentionCall describe_attention(const at::Tensor& query, const at::Tensor& key,
                                 const at::Tensor& value, const std::optional<at::Tensor>& mask,
                                 double dropout, bool causal, bool grouped_query) {
  if (query.is_nested() || key.is_nested()) {
    refuse("attention on nested tensors is not modelled: pad the batch and pass a mask");
  }
  const at::Context& context = at::globalContext();
  const at::Tensor bias = mask.value_or(at::Tensor());
  return {.query = present_spec(query),
          .key = present_spec(key),
          .value = present_spec(value),
          .mask = present_spec(bias),
          .dropout = dropout,
          .causal = causal,
          .grouped_query = grouped_query,
          .needs_grad = c10::GradMode::is_enabled() &&
                        (query.requires_grad() || key.requires_grad() || value.requires_grad()),
          .mask_needs_grad = bias.defined() && bias.requires_grad(),
          .strictly_deterministic =
              context.deterministicAlgorithms() && !context.deterministicAlgorithmsWarnOnly()};
}

void read_symbols_within(WithoutGuards scope) { without_guards() = std::move(scope); }

bool is_usable(AttentionBackend backend, const AttentionCall& call) {
  const at::Context& context = at::globalContext();
  const std::array enabled{context.userEnabledMathSDP(), context.userEnabledFlashSDP(),
                           context.userEnabledMemEfficientSDP(), context.userEnabledCuDNNSDP()};
  return enabled.at(static_cast<std::size_t>(backend)) && can_run(backend, call, session().target);
}

void install_attention_choice() {
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose);
  override_kernels(
      {"aten::_fused_sdp_choice"}, [](const auto& /*op*/, auto /*keys*/, c10::Stack* stack) {
        const Arguments a = torch::jit::last(*stack, 8);
        const std::int64_t choice =
            choose(a[0].toTensor(), a[1].toTensor(), a[2].toTensor(), a[3].toOptional<at::Tensor>(),
                   a[4].toDouble(), a[5].toBool(), std::nullopt, a[7].toBool());
        torch::jit::drop(*stack, 8);
        stack->emplace_back(choice);
      });
}

}  // namespace memplan::tracer
