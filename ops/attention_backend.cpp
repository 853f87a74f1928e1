#include "ops/attention_backend.h"

#include <cmath>

namespace memplan {
namespace {

bool since(const Target& target, int minor) { return target.torch >= TorchVersion{2, minor}; }

// What every fused kernel needs.
bool is_fusable(const AttentionCall& call) {
  const auto& [q, k, v] = std::tie(call.query, call.key, call.value);
  return q.rank() == 4 && k.rank() == 4 && v.rank() == 4 && q.dtype == k.dtype &&
         q.dtype == v.dtype && q.size(0) == k.size(0) && q.size(0) == v.size(0) && q.size(2) > 0 &&
         k.size(2) > 0 && k.size(1) > 0 && v.size(1) > 0;
}

bool rows_are_packed(const AttentionCall& call, bool unless_single_column) {
  const bool packed =
      call.query.stride(-1) == 1 && call.key.stride(-1) == 1 && call.value.stride(-1) == 1;
  return (packed || (unless_single_column && call.query.size(-1) == 1)) &&
         (!call.mask.defined() || (call.mask.rank() > 0 && call.mask.stride(-1) == 1));
}

bool heads_match(const AttentionCall& call, AttentionBackend backend, const Target& target) {
  const std::int64_t q = call.query.size(1);
  const std::int64_t k = call.key.size(1);
  const std::int64_t v = call.value.size(1);
  if (call.grouped_query && (backend != AttentionBackend::kEfficient || since(target, 14))) {
    return q % k == 0 && q % v == 0 && (k == v || backend == AttentionBackend::kCudnn);
  }
  return k == v && (q == k || (k == 1 && since(target, 14)));
}

bool flash_can_run(const AttentionCall& call, const Target& target) {
  const std::int64_t width = call.query.size(3);
  const int capability = target.gpu.capability();
  const bool small_shared_memory = (86 <= capability && capability <= 89) || capability >= 120;
  const bool too_wide_to_train = width > 192 && (width <= 224 || call.dropout > 0);
  return capability >= 80 && is_half(call.query.dtype) && !call.mask.defined() && width <= 256 &&
         width == call.key.size(3) && width == call.value.size(3) &&
         !(small_shared_memory && call.needs_grad && too_wide_to_train) &&
         (!call.causal || call.query.size(2) == call.key.size(2)) && rows_are_packed(call, true);
}

bool efficient_can_run(const AttentionCall& call, const Target& target) {
  const DType dtype = call.query.dtype;
  const bool ampere = target.gpu.major >= 8;
  if (dtype != DType::kF32 && dtype != DType::kF16 && !(dtype == DType::kBF16 && ampere)) {
    return false;
  }
  const std::int64_t alignment = is_half(dtype) ? 8 : ampere ? 4 : 1;
  const bool checks_offsets = ampere && since(target, 13) && !since(target, 16);
  for (const TensorSpec* tensor : {&call.query, &call.key, &call.value}) {
    if (tensor->size(3) == 0 || tensor->size(3) % alignment != 0) return false;
    if (checks_offsets && tensor->offset % alignment != 0) return false;
  }
  return call.query.size(3) == call.key.size(3) && rows_are_packed(call, false);
}

bool cudnn_takes_mask(const AttentionCall& call) {
  const TensorSpec& mask = call.mask;
  if (!mask.defined()) return true;
  if (call.mask_needs_grad || (mask.rank() != 2 && mask.rank() != 4)) return false;
  const Dims full{call.query.size(0), call.query.size(1), call.query.size(2), call.key.size(2)};
  for (std::int64_t dim = -mask.rank(); dim < 0; ++dim) {
    if (mask.size(dim) != 1 && mask.size(dim) != *(full.end() + dim)) return false;
  }
  return true;
}

bool cudnn_takes_widths(const AttentionCall& call, const Target& target) {
  const std::int64_t qk = call.query.size(3);
  const std::int64_t v = call.value.size(3);
  if (qk % 8 != 0 || v % 8 != 0) return false;
  if (qk <= 128 && v <= 128) return true;
  if (target.gpu.capability() == 90 && !since(target, 14)) return qk <= 256 && v <= 256;
  if (target.gpu.capability() != 90 && target.gpu.major != 10) return false;
  if (qk == 192 && v == 128) return true;
  return since(target, 14) && (call.needs_grad ? qk == 256 && v == 256 : qk <= 256 && v <= 256);
}

bool cudnn_can_run(const AttentionCall& call, const Target& target) {
  constexpr std::int64_t kMaxGrid = 65535;
  if (since(target, 12) && std::floor(call.dropout * 16) != call.dropout * 16) return false;
  if (since(target, 13) && std::max(call.query.size(0), call.query.size(1)) > kMaxGrid)
    return false;
  return target.gpu.major >= 8 && is_half(call.query.dtype) && !call.strictly_deterministic &&
         cudnn_takes_mask(call) && cudnn_takes_widths(call, target) && call.key.size(2) != 1 &&
         (call.query.size(2) != 1 || call.dropout == 0) && rows_are_packed(call, true);
}

}  // namespace

bool can_run(AttentionBackend backend, const AttentionCall& call, const Target& target) {
  if (backend == AttentionBackend::kMath) return true;
  if (!is_fusable(call) || !heads_match(call, backend, target)) return false;
  if (backend == AttentionBackend::kFlash) return flash_can_run(call, target);
  if (backend == AttentionBackend::kEfficient) return efficient_can_run(call, target);
  return cudnn_can_run(call, target);
}

}  // namespace memplan
