#include "tracer/op_traits.h"

#include <ATen/Context.h>

#include <algorithm>

#include "tracer/recorder.h"

namespace memplan::tracer {
namespace {

constexpr double kAnyFloat = 0.5;

bool mentions(std::string_view name, std::initializer_list<std::string_view> parts) {
  return std::any_of(parts.begin(), parts.end(), [&](std::string_view part) {
    return name.find(part) != std::string_view::npos;
  });
}

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

void blur_floats(Value& value) {
  if (std::holds_alternative<double>(value.held)) value.held = kAnyFloat;
  if (auto* list = std::get_if<Value::List>(&value.held)) {
    std::for_each(list->begin(), list->end(), blur_floats);
  }
}

template <class T>
void append_bytes(std::string& key, const T* values, std::size_t count = 1) {
  key.append(reinterpret_cast<const char*>(values), count * sizeof(T));
}

void append_tensor(std::string& key, const at::Tensor& tensor) {
  if (!tensor.defined()) {
    key += 'u';
    return;
  }
  const bool device = tensor.is_cuda();
  const bool number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
  const std::array header{device   ? 'T'
                          : number ? 'N'
                                   : 'H',
                          static_cast<char>(tensor.scalar_type()), static_cast<char>(tensor.dim()),
                          static_cast<char>(device ? aligned_offset(tensor) : 0)};
  append_bytes(key, &header);
  append_bytes(key, tensor.sizes().data(), tensor.sizes().size());
  append_bytes(key, tensor.strides().data(), tensor.strides().size());
}

void append_value(std::string& key, const c10::IValue& value, bool with_floats) {
  if (value.isTensor()) {
    append_tensor(key, value.toTensor());
  } else if (value.isInt()) {
    const std::int64_t whole = value.toInt();
    append_bytes(key += 'i', &whole);
  } else if (value.isDouble()) {
    const double real = with_floats ? value.toDouble() : kAnyFloat;
    append_bytes(key += 'd', &real);
  } else if (value.isBool()) {
    key += value.toBool() ? 't' : 'f';
  } else if (value.isList()) {
    key += '(';
    for (const c10::IValue& item : value.toListRef()) append_value(key, item, with_floats);
    key += ')';
  } else if (value.isString()) {
    (key += 's').append(value.toStringRef()) += '\0';
  } else {
    key += value.isComplexDouble() ? 'c' : 'n';
  }
}

}  // namespace

OpTraits::OpTraits(const c10::OperatorHandle& op)
    : handle(op),
      name(c10::toString(op.operator_name())),
      base(op.operator_name().name.substr(op.operator_name().name.find("::") + 2)),
      text(recorder().intern(name)),
      returned(returned_arguments(op.schema())),
      custom(!name.starts_with("aten::")),
      elementwise(!custom && op.hasTag(at::Tag::pointwise)),
      random(op.hasTag(at::Tag::nondeterministic_seeded)),
      uses_cudnn(mentions(base, {"conv", "cudnn"}) && !mentions(base, {"convert", "attention"})),
      uses_blas(base.ends_with("mm") || base.ends_with("mm_") || base.ends_with("mv")),
      takes_host_tensors(custom ||
                         mentions(base, {"attention", "ctc_loss", "_foreach_", "_fused_"}) ||
                         base == "copy_") {
  const bool floats_are_operands =
      elementwise || (base.starts_with("_foreach_") && base != "_foreach_norm") ||
      is_one_of(base, {"_fused_adam_", "_fused_adamw_", "_fused_adagrad_", "fill_", "masked_fill_",
                       "normal_", "native_dropout_backward"});
  const bool fills_self =
      is_one_of(base, {"fill_", "zero_", "copy_", "random_", "uniform_", "normal_"});
  for (const c10::Argument& argument : op.schema().arguments()) {
    const bool written = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
    parameters.push_back({
        .written = written,
        .overwritten = written && (argument.is_out() || fills_self),
        .value_is_irrelevant = !custom && (floats_are_operands || argument.name() == "lr"),
        .is_generator = argument.name() == "generator",
    });
  }
}

void OpTraits::give(c10::Stack& stack, c10::Stack results) const {
  torch::jit::drop(stack, parameters.size());
  std::move(results.begin(), results.end(), std::back_inserter(stack));
}

MathFlags OpTraits::flags() const {
  const at::Context& context = at::globalContext();
  const auto allows_tf32 = [&](at::Float32Op op) {
    return context.float32Precision(at::Float32Backend::CUDA, op) == at::Float32Precision::TF32;
  };
  MathFlags flags{.deterministic = !elementwise && context.deterministicAlgorithms(),
                  .default_dtype = to_dtype(c10::get_default_dtype_as_scalartype())};
  if (uses_blas) flags.tf32 = allows_tf32(at::Float32Op::MATMUL);
  if (uses_cudnn) {
    flags.tf32 = allows_tf32(mentions(base, {"rnn"}) ? at::Float32Op::RNN : at::Float32Op::CONV);
    flags.cudnn_benchmark = context.benchmarkCuDNN() && mentions(base, {"conv"});
    flags.cudnn_deterministic = context.deterministicCuDNN();
    flags.cudnn_disabled = !context.userEnabledCuDNN();
  }
  return flags;
}

OpCall OpTraits::describe(Arguments arguments) const {
  OpCall call{.op = name, .arguments = {}, .flags = flags()};
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    Value& value = call.arguments.emplace_back(to_value(arguments[i]));
    if (parameters[i].value_is_irrelevant) blur_floats(value);
  }
  return call;
}

void OpTraits::append_key(Arguments arguments, std::string& key) const {
  const MathFlags current = flags();
  append_bytes(key, &current);
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    append_value(key, arguments[i], !parameters[i].value_is_irrelevant);
  }
}

}  // namespace memplan::tracer
