// cuDNN's RNN, GRU and LSTM, and the fused cells.
#include "ops/rules/reduce_kernel.h"
#include "ops/rules/rules.h"

namespace memplan::rules {
namespace {

constexpr std::int64_t kLstm = 2;
constexpr std::int64_t kGru = 3;

// The arguments from `mode` on stand in the same order in the forward and the backward op.
struct Network {
  Network(const Sketch& s, std::size_t first)
      : input(s.tensor(0)),
        mode(s.argument(first).integer()),
        hidden(s.argument(first + 1).integer()),
        projection(s.argument(first + 2).integer()),
        layers(s.argument(first + 3).integer()),
        packed_steps(std::ssize(s.argument(first + 8).list())),
        packed(packed_steps > 0),
        batch_first(s.argument(first + 4).flag() && !packed),
        dropout(s.argument(first + 5).flag()),
        training(s.argument(first + 6).flag()),
        directions(s.argument(first + 7).flag() ? 2 : 1) {}

  [[nodiscard]] std::int64_t gates() const { return mode == kLstm ? 4 : mode == kGru ? 3 : 1; }
  [[nodiscard]] std::int64_t width() const { return projection > 0 ? projection : hidden; }
  [[nodiscard]] std::int64_t tokens() const { return input.numel() / input.size(-1); }
  [[nodiscard]] std::int64_t steps(std::int64_t batch) const {
    return packed ? packed_steps : tokens() / std::max<std::int64_t>(batch, 1);
  }

  [[nodiscard]] TensorSpec time_major(const TensorSpec& t) const {
    return batch_first ? t.transposed(0, 1) : t;
  }

  // Stored time-major, and shaped as the caller's input is.
  [[nodiscard]] TensorSpec sequence(std::int64_t features) const {
    Dims sizes = time_major(input).sizes;
    sizes.back() = features;
    return time_major(TensorSpec::contiguous(input.dtype, sizes));
  }

  // cuDNN keeps room for biases even in a network without them.
  [[nodiscard]] TensorSpec flat_weights() const {
    const std::int64_t inputs = input.size(-1) + (layers - 1) * directions * width();
    const std::int64_t per_layer = gates() * hidden * (width() + 2) + projection * hidden;
    return TensorSpec::contiguous(input.dtype,
                                  {directions * (gates() * hidden * inputs + layers * per_layer)});
  }

  const TensorSpec& input;
  std::int64_t mode;
  std::int64_t hidden;
  std::int64_t projection;
  std::int64_t layers;
  std::int64_t packed_steps;
  bool packed;
  bool batch_first;
  bool dropout;
  bool training;
  std::int64_t directions;
};

// Fitted to what cuDNN reports (bench/record_rnn_workspaces.py): the larger of the needs of the
// forward and the backward pass.
Buffer workspace(Sketch& s, const Network& net) {
  const Bytes item = item_bytes(net.input.dtype);
  const std::int64_t inputs = net.input.size(-1);
  const std::int64_t batch = s.tensor(4).size(1);
  const std::int64_t steps = net.steps(batch);
  const bool lstm = net.mode == kLstm;
  const Bytes column = net.tokens() * item;
  const Bytes state = batch * net.hidden * item;
  const Bytes states = net.layers * net.directions * state;
  // cuDNN repacks the input and the output of a padded batch.
  const Bytes repacked = net.packed ? 0 : column * (inputs + net.directions * net.width());

  Bytes forward = repacked + states * (lstm && !net.packed ? 6 : 2);
  Bytes backward = 2 * repacked + states * (lstm ? 11 : 3 + 2 * net.directions);
  if (net.directions == 1) {
    forward += net.gates() * (std::min<std::int64_t>(steps, 256) * state + states);
    backward += column * std::max(inputs, net.hidden);
    backward += state * (net.layers == 1 ? steps : (net.layers + 1) * (steps < 24 ? 1 : 8));
  } else {
    forward += column * net.hidden * (2 * net.gates() + 4);
    backward += 4 * column * std::max(inputs, net.hidden * std::min<std::int64_t>(net.layers, 2));
    if (lstm || net.layers == 1 || inputs > net.hidden) backward += 2 * column * net.hidden;
  }
  const Bytes biases = 2 * net.gates() * net.hidden * net.layers * net.directions * item;
  const Bytes bytes = net.layers * net.directions * 8 * kMiB + net.flat_weights().bytes() - biases +
                      std::max(forward, net.training ? backward : 0);
  // For narrow networks PyTorch may pick a persistent algorithm, which takes up to 16 KiB a token.
  const Bytes persistent = net.hidden <= 384 ? net.tokens() * net.directions * 16 * kKiB : 0;
  return s.estimate(bytes, bytes + bytes / 2 + persistent);
}

Bytes reserve_bytes(const Network& net) {
  const Bytes plane = net.tokens() * net.hidden * net.directions * item_bytes(net.input.dtype);
  const std::int64_t planes = net.mode == kLstm ? 6 : net.mode == kGru ? 7 : 2;
  const Bytes masks = net.dropout ? (net.layers - 1) * plane / item_bytes(net.input.dtype) : 0;
  // The gates of every layer, then the outputs of all but the last, then the dropout masks.
  return round_up(plane * (planes - 1) * net.layers, 32) + round_up(plane * (net.layers - 1), 32) +
         round_up(masks, 32) + 256;
}

void rnn_forward(Sketch& s) {
  const Network net(s, 6);
  TensorSpec weights = s.tensor(3);
  if (weights.defined()) {
    weights.argument = 3;
    s.result(4, {weights});
  } else {
    s.output(4, net.flat_weights());
  }
  const Buffer input = s.contiguous(net.time_major(net.input));
  s.output(0, net.sequence(net.directions * net.width()));
  s.output(1, s.tensor(4).packed());
  s.output(2,
           net.mode == kLstm ? s.tensor(5).packed() : TensorSpec::contiguous(net.input.dtype, {0}));
  const Buffer scratch = workspace(s, net);
  s.output(3, TensorSpec::contiguous(DType::kU8, {net.training ? reserve_bytes(net) : 0}));
}

void rnn_backward(Sketch& s) {
  const Network net(s, 10);
  const Buffer zero_output = s.copy_if(!s.tensor(7).defined(), s.tensor(6));
  const Buffer zero_hidden = s.copy_if(!s.tensor(8).defined(), s.tensor(4));
  const Buffer zero_cell = s.copy_if(!s.tensor(9).defined(), s.tensor(5));
  {
    const Buffer input = s.contiguous(net.time_major(net.input));
    const Buffer gradient = s.contiguous(net.time_major(s.tensor(s.tensor(7).defined() ? 7 : 6)));
    s.output(0, net.sequence(net.input.size(-1)));
    s.output(1, s.tensor(4).packed());
    if (net.mode == kLstm) s.output(2, s.tensor(5).packed());
    workspace(s, net).reset();
  }
  Value::List gradients;
  if (s.argument(21).list().at(3).flag()) {
    const Buffer input = s.contiguous(net.time_major(net.input));
    TensorSpec view = s.output(3, net.flat_weights());
    workspace(s, net).reset();
    for (const Value& weight : s.argument(1).list()) {
      view.sizes = weight.tensor().sizes;
      view.strides = view.packed().strides;
      gradients.push_back({view});
      view.offset += view.numel();
    }
  }
  s.result(3, {std::move(gradients)});
}

void gru_cell(Sketch& s) {
  const TensorSpec& state = s.tensor(2);
  s.output(1, TensorSpec::contiguous(state.dtype, {state.size(0), 5 * state.size(1)}));
  s.output(0, state.packed());
}

void cell_bias_gradient(Sketch& s, bool has_bias, std::size_t index, const TensorSpec& gates) {
  s.output_if(has_bias, index, TensorSpec::contiguous(gates.dtype, {gates.size(1)}));
  if (has_bias) sum_kernel(s, gates, {0});
}

void lstm_cell(Sketch& s) {
  s.output(2, s.tensor(0).packed());
  s.output(0, s.tensor(2).packed());
  s.output(1, s.tensor(2).packed());
}

void lstm_cell_backward(Sketch& s) {
  const TensorSpec gates = s.output(0, s.tensor(4).packed());
  s.output(1, s.tensor(2).packed());
  cell_bias_gradient(s, s.argument(5).flag(), 2, gates);
}

void gru_cell_backward(Sketch& s) {
  const TensorSpec& gradient = s.tensor(0);
  const TensorSpec gates =
      TensorSpec::contiguous(gradient.dtype, {gradient.size(0), 3 * gradient.size(1)});
  s.output(0, gates);
  s.output(1, gates);
  s.output(2, gradient.packed());
  for (const std::size_t bias : {3U, 4U}) cell_bias_gradient(s, s.argument(2).flag(), bias, gates);
}

void dropout_state(Sketch& s) {
  s.output(0, TensorSpec::contiguous(DType::kU8, {s.target().gpu.multiprocessors * Bytes{49152}}));
}

}  // namespace

void add_recurrent(Table& table) {
  add(table, {"_cudnn_rnn"}, rnn_forward);
  add(table, {"_thnn_fused_lstm_cell"}, lstm_cell);
  add(table, {"_thnn_fused_lstm_cell_backward_impl"}, lstm_cell_backward);
  add(table, {"_thnn_fused_gru_cell"}, gru_cell);
  add(table, {"_thnn_fused_gru_cell_backward"}, gru_cell_backward);
  add(table, {"_cudnn_rnn_backward"}, rnn_backward);
  add(table, {"_cudnn_init_dropout_state"}, dropout_state);
}

}  // namespace memplan::rules
