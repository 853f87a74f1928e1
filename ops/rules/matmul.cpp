// Matrix products.
#include "ops/rules/rules.h"

namespace memplan::rules {
namespace {

// Whether cuBLAS can read the last two dimensions as a row- or column-major matrix.
bool is_blas_matrix(const TensorSpec& t) {
  const auto leads = [&](std::int64_t unit, std::int64_t other) {
    return t.stride(unit) == 1 && t.stride(other) >= std::max<std::int64_t>(1, t.size(unit));
  };
  return leads(-1, -2) || leads(-2, -1);
}

bool is_row_major(const TensorSpec& result) {
  if (result.rank() == 2 && result.is_dense()) return result.is_contiguous();
  return result.stride(-2) != 1 || result.stride(-1) < result.size(-2);
}

// cuBLAS is column-major, so for a row-major result it takes the second matrix first.
void gemm(Sketch& s, const TensorSpec& left, const TensorSpec& right, const TensorSpec& result,
          bool lt) {
  if (result.numel() == 0 || left.size(-1) == 0) return;
  const auto prepare = [&](const TensorSpec& t) {
    return s.copy_if(!is_blas_matrix(t) && !(t.rank() == 2 && t.is_dense()), t);
  };
  const bool swapped = is_row_major(result) && (result.rank() == 2 || result.size(-1) > 1);
  const Buffer result_copy = prepare(result);
  Buffer first = prepare(swapped ? right : left);
  Buffer second = prepare(swapped ? left : right);
  s.step(StepKind::kBlas);
  if (lt) s.step(StepKind::kBlasLt);
}

void mm(Sketch& s) {
  s.outputs();
  gemm(s, s.tensor(0), s.tensor(1), s.inferred(0), false);
}

void addmm(Sketch& s) {
  s.outputs();
  const TensorSpec& bias = s.tensor(0);
  const TensorSpec& right = s.tensor(2);
  const TensorSpec& result = s.inferred(0);
  const std::size_t beta = s.call().op.find(".dtype") == std::string::npos ? 3 : 4;
  const bool row_bias = bias.rank() > 0 && bias.is_contiguous() && bias.size(-1) == right.size(1) &&
                        bias.numel() == right.size(1);
  const bool lt = s.target().addmm_uses_lt && row_bias && s.argument(beta).number() == 1 &&
                  result.is_contiguous() && result.argument != 0 && is_floating(right.dtype) &&
                  right.size(0) > 1 && right.size(1) > 1;
  gemm(s, s.tensor(1), right, result, lt);
}

void baddbmm(Sketch& s) {
  s.outputs();
  gemm(s, s.tensor(1), s.tensor(2), s.inferred(0), false);
}

// One matrix product for each item of the batch, into the same result.
void addbmm(Sketch& s) {
  s.outputs();
  const auto item_of = [](TensorSpec batch) {
    batch.sizes.erase(batch.sizes.begin());
    batch.strides.erase(batch.strides.begin());
    return batch;
  };
  for (std::int64_t i = 0; i < s.tensor(1).size(0); ++i) {
    gemm(s, item_of(s.tensor(1)), item_of(s.tensor(2)), s.inferred(0), false);
  }
}

void addmv(Sketch& s) {
  s.outputs();
  const TensorSpec& matrix = s.tensor(1);
  const TensorSpec& vector = s.tensor(2);
  if (matrix.numel() == 0) return;
  const Buffer packed_vector = s.copy_if(vector.stride(0) == 0 && vector.numel() > 1, vector);
  const Buffer packed_matrix =
      s.copy_if(!is_blas_matrix(matrix) && !matrix.is_contiguous(), matrix);
  s.step(StepKind::kBlas);
}

void dot(Sketch& s) {
  s.output(0, TensorSpec::contiguous(s.tensor(0).dtype, {}));
  s.step(StepKind::kBlas);
}

void scaled_mm(Sketch& s) {
  s.outputs();
  s.step(StepKind::kBlas);
  s.step(StepKind::kBlasLt);
}

void grouped_mm(Sketch& s) {
  const TensorSpec& left = s.tensor(0);
  const TensorSpec& right = s.tensor(1);
  const std::int64_t groups = s.tensor(2).defined() ? s.tensor(2).numel() : left.size(0);
  const std::int64_t columns = right.size(-1);
  Dims padded{left.size(-2), round_up(columns, 16 / item_bytes(left.dtype))};
  if (left.rank() == right.rank()) padded.insert(padded.begin(), groups);
  TensorSpec result = TensorSpec::contiguous(left.dtype, padded);
  result.sizes.back() = columns;
  s.output(0, result);

  const GpuProfile& gpu = s.target().gpu;
  if (left.dtype != DType::kBF16 || (gpu.major != 9 && gpu.major != 10)) {
    s.step(StepKind::kBlas);
    return;
  }
  // One buffer has each group's shape, pointers and strides, and another a tensor map for each
  // multiprocessor.
  const Buffer problems = s.temporary(36 * groups + 24 * round_up(groups, 2));
  s.scratch(Bytes{512} * gpu.multiprocessors);
}

}  // namespace

void add_matmul(Table& table) {
  add(table, {"mm", "bmm"}, mm);
  add(table, {"addmm", "addmm_", "_addmm_activation"}, addmm);
  add(table, {"baddbmm", "baddbmm_"}, baddbmm);
  add(table, {"addbmm", "addbmm_"}, addbmm);
  add(table, {"addmv", "addmv_"}, addmv);
  add(table, {"dot", "vdot"}, dot);
  add(table, {"_scaled_mm", "_scaled_mm_v2"}, scaled_mm);
  add(table, {"_grouped_mm"}, grouped_mm);
  add(table, {"addr"}, results_only);
}

}  // namespace memplan::rules
