// The three fused attention backends. Tensors are [batch, heads, tokens, width].
#include "ops/rules/rules.h"

namespace memplan::rules {
namespace {

struct Shape {
  Shape(const TensorSpec& query, const TensorSpec& key, const TensorSpec& value)
      : dtype(query.dtype),
        batch(query.size(0)),
        heads(query.size(1)),
        queries(query.size(2)),
        keys(key.size(2)),
        width(query.size(3)),
        value_width(value.size(3)),
        grouped(key.size(1) != heads) {}

  [[nodiscard]] std::int64_t rows() const { return batch * heads * queries; }
  // The size of a key's or value's gradient before it is summed over the query heads that share it.
  [[nodiscard]] Bytes ungrouped(std::int64_t columns) const {
    return grouped ? batch * heads * keys * columns * item_bytes(dtype) : 0;
  }

  DType dtype;
  std::int64_t batch;
  std::int64_t heads;
  std::int64_t queries;
  std::int64_t keys;
  std::int64_t width;
  std::int64_t value_width;
  bool grouped;
};

TensorSpec token_major(const TensorSpec& t) { return t.transposed(1, 2).packed().transposed(1, 2); }

Buffer token_major_copy(Sketch& s, const TensorSpec& t) { return s.contiguous(t.transposed(1, 2)); }

TensorSpec empty_like_by_token(const TensorSpec& t) {
  return t.transposed(1, 2).like().transposed(1, 2);
}

void give_lengths(Sketch& s, const Shape& shape) {
  s.result(4, {shape.queries});
  s.result(5, {shape.keys});
}

void cudnn_forward(Sketch& s) {
  const TensorSpec& query = s.tensor(0);
  const Shape shape(query, s.tensor(1), s.tensor(2));
  s.output(6, TensorSpec::contiguous(DType::kI64, {}));
  s.output(7, TensorSpec::contiguous(DType::kI64, {}));
  const Dims sizes{shape.batch, shape.heads, shape.queries, shape.value_width};
  s.output(0, sizes == query.sizes ? query.like()
                                   : TensorSpec::dense(shape.dtype, sizes, query.stride_order()));
  s.output_if(s.argument(4).flag(), 1,
              TensorSpec::contiguous(DType::kF32, {shape.batch, shape.heads, shape.queries, 1}));
  give_lengths(s, shape);
  s.result(8, {TensorSpec{}});
  s.scratch(256);
}

void cudnn_backward(Sketch& s) {
  const Shape shape(s.tensor(1), s.tensor(2), s.tensor(3));
  for (std::size_t i = 0; i < 3; ++i) s.output(i, s.tensor(i + 1).like());
  const Buffer gradient = s.copy_if(s.tensor(0).stride(-1) != 1, s.tensor(0));
  s.scratch(256 + 4 * shape.rows() * (shape.width + 1) +
            shape.ungrouped(shape.width + shape.value_width));
}

std::int64_t flash_width(std::int64_t width) { return round_up(width, width > 128 ? 64 : 32); }

// With too little work to fill the GPU, flash attention splits the keys. It takes the fewest
// splits that come within 85% of the best use of the multiprocessors.
std::int64_t flash_splits(const Shape& shape, const GpuProfile& gpu) {
  const std::int64_t work = shape.batch * shape.heads * ceil_div(shape.queries, 64);
  const std::int64_t slots = std::int64_t{2} * gpu.multiprocessors;
  if (5 * work >= 4 * slots) return 1;
  const std::int64_t key_tiles = ceil_div(shape.keys, shape.width <= 64    ? 256
                                                      : shape.width <= 128 ? 128
                                                                           : 64);
  const std::int64_t most = std::min({std::int64_t{128}, slots, key_tiles});
  const auto occupancy = [&](std::int64_t splits) {
    if (splits > 1 && ceil_div(key_tiles, splits) == ceil_div(key_tiles, splits - 1)) return 0.0;
    return static_cast<double>(work * splits) / static_cast<double>(round_up(work * splits, slots));
  };
  double best = 0;
  for (std::int64_t splits = 1; splits <= most; ++splits) best = std::max(best, occupancy(splits));
  std::int64_t splits = 1;
  while (splits < most && occupancy(splits) < 0.85 * best) ++splits;
  return splits;
}

void flash_forward(Sketch& s) {
  const Shape shape(s.tensor(0), s.tensor(1), s.tensor(2));
  const bool dropout = s.argument(3).flag();
  s.output(0, empty_like_by_token(s.tensor(0)));
  s.output(1, TensorSpec::contiguous(DType::kF32, {shape.batch, shape.heads, shape.queries}));
  const std::int64_t splits =
      dropout || shape.rows() == 0 ? 1 : flash_splits(shape, s.target().gpu);
  const Bytes partial = splits > 1 ? 4 * splits * shape.rows() : 0;
  Buffer partial_sums = s.temporary(partial);
  const Buffer partial_outputs = s.temporary(partial * flash_width(shape.width));
  Buffer random_state = s.temporary(16);
  s.output(7, TensorSpec::contiguous(DType::kU64, {}));
  if (dropout) random_state = s.temporary(16);
  s.output(6, TensorSpec::contiguous(DType::kU64, {2}), std::move(random_state));
  give_lengths(s, shape);
  s.output(8, TensorSpec::contiguous(shape.dtype, {0}));
  partial_sums.reset();
}

void flash_backward(Sketch& s) {
  const Shape shape(s.tensor(1), s.tensor(2), s.tensor(3));
  const Buffer gradient = token_major_copy(s, s.tensor(0));
  const Buffer output = token_major_copy(s, s.tensor(4));
  for (std::size_t i = 0; i < 3; ++i) s.output(i, empty_like_by_token(s.tensor(i + 1)));
  const Bytes row_sums = 4 * shape.batch * shape.heads * round_up(shape.queries, 128);
  const std::int64_t copies = s.flags().deterministic
                                  ? ceil_div(s.target().gpu.multiprocessors,
                                             std::max<std::int64_t>(shape.batch * shape.heads, 1))
                                  : 1;
  const Buffer sums = s.temporary(row_sums);
  const Buffer query_accumulator = s.temporary(copies * row_sums * flash_width(shape.width));
  const Buffer key_gradients = s.temporary(shape.ungrouped(shape.width));
  const Buffer value_gradients = s.temporary(shape.ungrouped(shape.width));
}

void efficient_forward(Sketch& s) {
  const Shape shape(s.tensor(0), s.tensor(1), s.tensor(2));
  const TensorSpec output = TensorSpec::contiguous(
      shape.dtype, {shape.batch, shape.heads, shape.queries, shape.value_width});
  s.output(0, token_major(output));
  s.output(1, TensorSpec::contiguous(DType::kF32,
                                     {shape.batch, shape.heads,
                                      s.argument(4).flag() ? round_up(shape.queries, 32) : 0}));
  for (const std::size_t seed : {2U, 3U})
    s.output(seed, {.place = Place::kHost, .dtype = DType::kI64});
  if (is_half(shape.dtype) && shape.value_width > 128) s.scratch(4 * output.numel());
}

// The workspace holds tiles of the query's gradient, each with a lock. For wide 16-bit heads, it
// also holds tiles of the key's and the value's gradients.
Bytes efficient_workspace(const Shape& shape, bool deterministic) {
  const std::int64_t widest = std::max(shape.width, shape.value_width);
  const bool half = is_half(shape.dtype);
  const std::int64_t rows = widest <= 64 ? 64 : 128;
  const std::int64_t columns = half && 64 < widest && widest <= 128 ? 128 : 64;
  Bytes per_head =
      ceil_div(shape.queries, rows) * ceil_div(shape.width, columns) * (4 * rows * columns + 16);
  if (half && widest > 128) {
    const std::int64_t room = 200 / std::max<std::int64_t>(shape.batch * shape.heads, 1);
    const std::int64_t splits =
        deterministic ? 1
                      : std::max<std::int64_t>(std::min(ceil_div(shape.keys, columns), room), 1);
    per_head +=
        4 * splits * columns * (round_up(shape.width, rows) + round_up(shape.value_width, rows));
  }
  return shape.batch * shape.heads * per_head;
}

void efficient_backward(Sketch& s) {
  const Shape shape(s.tensor(1), s.tensor(2), s.tensor(3));
  const Buffer gradient = token_major_copy(s, s.tensor(0));
  for (std::size_t i = 0; i < 3; ++i) s.output(i, token_major(s.tensor(i + 1)));
  s.result(3, {TensorSpec{}});
  if (const TensorSpec& bias = s.tensor(4); bias.defined() && s.argument(10).list().at(3).flag()) {
    TensorSpec padded = bias;
    padded.sizes.back() = round_up(bias.size(-1), 16);
    padded = padded.packed();
    Buffer memory = s.copy(padded);
    padded.sizes = bias.sizes;
    s.output(3, padded, std::move(memory));
  }
  // The 16-bit kernels work out sum(gradient * output) themselves.
  Buffer row_sums;
  {
    const Buffer products = s.copy_if(!is_half(shape.dtype), s.tensor(5));
    row_sums = s.temporary(4 * shape.rows());
    if (!is_half(shape.dtype) && shape.heads > 1 && shape.queries > 1)
      row_sums = s.temporary(4 * shape.rows());
  }
  const Buffer workspace = s.temporary(efficient_workspace(shape, s.flags().deterministic));
  row_sums.reset();
}

}  // namespace

void add_attention(Table& table) {
  add(table, {"_scaled_dot_product_cudnn_attention"}, cudnn_forward);
  add(table, {"_scaled_dot_product_cudnn_attention_backward"}, cudnn_backward);
  add(table, {"_scaled_dot_product_flash_attention"}, flash_forward);
  add(table, {"_scaled_dot_product_flash_attention.quantized"}, unknown_temporaries);
  add(table, {"_scaled_dot_product_flash_attention_backward"}, flash_backward);
  add(table, {"_scaled_dot_product_efficient_attention"}, efficient_forward);
  add(table, {"_scaled_dot_product_efficient_attention_backward"}, efficient_backward);
}

}  // namespace memplan::rules
