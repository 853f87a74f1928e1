// Reimplements the host code between torch.lstm, torch.gru or torch.rnn_* and aten::_cudnn_rnn. A
// CUDA build's version calls cuDNN, and a CPU build has none.
#include <ATen/native/RNN.h>
#include <ATen/ops/_cudnn_init_dropout_state.h>
#include <ATen/ops/_cudnn_rnn.h>
#include <ATen/ops/empty.h>

#include "ops/probe/torch_values.h"
#include "tracer/device_memory.h"
#include "tracer/install.h"
#include "tracer/session.h"

namespace memplan::tracer {
namespace {

using at::Tensor;
using at::TensorList;

enum Mode : std::uint8_t { kRelu, kTanh, kLstm, kGru };

// cuDNN's buffer has room for two biases a layer even if the network has none.
std::int64_t flat_size(TensorList weights, std::int64_t per_layer) {
  std::int64_t size = 0;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    size += weights[i].numel();
    if (per_layer < 4 && static_cast<std::int64_t>(i) % per_layer < 2) size += weights[i].size(0);
  }
  return size;
}

// Copies the weights into one new buffer; with `adopt`, they become views of it.
Tensor flatten(TensorList weights, std::int64_t per_layer, c10::ScalarType dtype, bool adopt,
               std::vector<Tensor>* views = nullptr) {
  const Tensor buffer =
      at::empty({flat_size(weights, per_layer)}, weights[0].options().dtype(dtype)).zero_();
  std::int64_t offset = 0;
  for (const Tensor& weight : weights) {
    const Tensor view = buffer.narrow(0, offset, weight.numel()).view(weight.sizes()).copy_(weight);
    offset += weight.numel();
    if (adopt) weight.set_(view);
    if (views != nullptr) views->push_back(view);
  }
  return buffer;
}

// The buffer that the weights are views of, if they are flattened.
Tensor find_flat_buffer(TensorList weights, std::int64_t per_layer) {
  for (const Tensor& weight : weights) {
    if (!weight.is_alias_of(weights[0])) return {};
  }
  const std::int64_t size = flat_size(weights, per_layer);
  if (weights[0].storage().nbytes() < static_cast<std::size_t>(size) * weights[0].itemsize())
    return {};
  return make_view(weights[0].storage(), c10::DispatchKey::CUDA, weights[0].scalar_type(), {size},
                   {1}, 0);
}

// Made at the first use of dropout, and kept.
Tensor dropout_state(double dropout, bool train) {
  static auto* const state = new std::pair<std::uint32_t, Tensor>;
  if (state->first != session().number && train && dropout > 0) {
    *state = {session().number, at::_cudnn_init_dropout_state(
                                    dropout, train, 0, at::device(own_device()).dtype(c10::kByte))};
    label(state->second, Category::kWorkspace, "cuDNN dropout state");
  }
  return state->first == session().number ? state->second : Tensor();
}

struct Settings {
  bool has_biases;
  std::int64_t layers;
  double dropout;
  bool train;
  bool bidirectional;
  bool batch_first;
};

std::array<Tensor, 3> run(Mode mode, const Tensor& input, const Tensor& batch_sizes,
                          const Tensor& hidden, const Tensor& cell, TensorList weights,
                          const Settings& settings) {
  const bool projects = cell.defined() && cell.size(2) != hidden.size(2);
  const std::int64_t per_layer = (settings.has_biases ? 4 : 2) + (projects ? 1 : 0);
  c10::IntArrayRef lengths;
  if (batch_sizes.defined()) {
    lengths = {static_cast<const std::int64_t*>(batch_sizes.const_data_ptr()),
               static_cast<std::size_t>(batch_sizes.numel())};
  }
  auto [output, last_hidden, last_cell, reserve, buffer] = at::_cudnn_rnn(
      input, weights, per_layer, find_flat_buffer(weights, per_layer), hidden, cell, mode,
      projects ? cell.size(2) : hidden.size(2), projects ? hidden.size(2) : 0, settings.layers,
      settings.batch_first, settings.dropout, settings.train, settings.bidirectional, lengths,
      dropout_state(settings.dropout, settings.train));
  return {output, last_hidden, last_cell};
}

template <Mode mode, class... Rest>
void padded(Tensor& output, Tensor& last, const Tensor& input, const Tensor& hidden,
            TensorList weights, Rest... rest) {
  const auto results = run(mode, input, {}, hidden, {}, weights, {rest...});
  std::tie(output, last) = std::tie(results[0], results[1]);
}

template <Mode mode, class... Rest>
void packed(Tensor& output, Tensor& last, const Tensor& data, const Tensor& batch_sizes,
            const Tensor& hidden, TensorList weights, Rest... rest) {
  const auto results = run(mode, data, batch_sizes, hidden, {}, weights, {rest..., false});
  std::tie(output, last) = std::tie(results[0], results[1]);
}

template <class... Rest>
void padded_lstm(Tensor& output, Tensor& last, Tensor& cell, const Tensor& input, TensorList state,
                 TensorList weights, Rest... rest) {
  std::tie(output, last, cell) =
      std::tuple_cat(run(kLstm, input, {}, state[0], state[1], weights, {rest...}));
}

template <class... Rest>
void packed_lstm(Tensor& output, Tensor& last, Tensor& cell, const Tensor& data,
                 const Tensor& batch_sizes, TensorList state, TensorList weights, Rest... rest) {
  std::tie(output, last, cell) =
      std::tuple_cat(run(kLstm, data, batch_sizes, state[0], state[1], weights, {rest..., false}));
}

void flatten_weights(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                     c10::Stack* stack) {
  const Arguments arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const std::vector<Tensor> weights = arguments[0].toTensorVector();
  const Tensor buffer = flatten(weights, arguments[1].toInt(), weights.at(0).scalar_type(), true);
  torch::jit::drop(*stack, arguments.size());
  stack->emplace_back(buffer);
}

// Under autocast cuDNN's RNNs run in fp16, whichever dtype was asked for.
void autocast_rnn(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, c10::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastCUDA);
  c10::IValue* arguments = &torch::jit::peek(*stack, 0, op.schema().arguments().size());
  const auto needs_cast = [](const Tensor& t) {
    return t.defined() && t.is_floating_point() && t.scalar_type() != c10::kDouble &&
           t.scalar_type() != c10::kHalf;
  };
  if (const std::vector<Tensor> weights = arguments[1].toTensorVector();
      needs_cast(weights.at(0))) {
    std::vector<Tensor> views;
    arguments[3] = flatten(weights, arguments[2].toInt(), c10::kHalf, false, &views).detach();
    arguments[1] = views;
  }
  for (const int index : {5, 4, 0}) {
    c10::IValue& value = arguments[index];
    if (value.isTensor() && needs_cast(value.toTensor())) value = value.toTensor().to(c10::kHalf);
  }
  op.callBoxed(stack);
}

}  // namespace

void install_recurrent_kernels() {
  namespace native = at::native;
  native::lstm_cudnn_stub.set_cuda_dispatch_ptr(padded_lstm);
  native::gru_cudnn_stub.set_cuda_dispatch_ptr(padded<kGru>);
  native::rnn_tanh_cudnn_stub.set_cuda_dispatch_ptr(padded<kTanh>);
  native::rnn_relu_cudnn_stub.set_cuda_dispatch_ptr(padded<kRelu>);
  native::lstm_packed_cudnn_stub.set_cuda_dispatch_ptr(packed_lstm);
  native::gru_packed_cudnn_stub.set_cuda_dispatch_ptr(packed<kGru>);
  native::rnn_tanh_packed_cudnn_stub.set_cuda_dispatch_ptr(packed<kTanh>);
  native::rnn_relu_packed_cudnn_stub.set_cuda_dispatch_ptr(packed<kRelu>);
  override_kernels({"aten::_cudnn_rnn_flatten_weight"}, flatten_weights);
  if (const auto op = find_op("aten::_cudnn_rnn"))
    override_kernel(*op, c10::DispatchKey::AutocastCUDA, autocast_rnn);
}

}  // namespace memplan::tracer
