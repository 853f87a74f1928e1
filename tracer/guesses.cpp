#include "tracer/guesses.h"

#include <ATen/EmptyTensor.h>

#include <atomic>

#include "tracer/attribution.h"
#include "tracer/device_memory.h"
#include "tracer/known_values.h"
#include "tracer/session.h"
#include "tracer/stand_ins.h"

namespace memplan::tracer {
namespace {

constexpr std::int64_t kMaxGuessesPerStep = 200'000;
std::atomic<std::int64_t> guesses_this_step{0};

// One element that stands for the whole tensor.
at::Tensor representative(const at::Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  const Dims ones(tensor.sizes().size(), 1);
  at::Tensor element = host_zeros(tensor.scalar_type(), ones, ones);
  if (tensor.numel() == 0) return element;
  if (!is_known(tensor)) return element.fill_(block_of(tensor).typical);
  return element.copy_(values_of(tensor).as_strided(ones, ones));
}

// Which result of the op holds indices, and which argument names their dimension.
struct Selection {
  std::size_t result;
  std::optional<std::size_t> dim_argument;
};

std::optional<Selection> selection_of(const OpTraits& op) {
  if (op.base == "topk" || op.base == "sort") return Selection{1, 2};
  if (op.base == "argmax" || op.base == "argmin") return Selection{0, 1};
  if (op.name == "aten::max.dim" || op.name == "aten::min.dim") return Selection{1, 1};
  if (op.base == "multinomial") return Selection{0, std::nullopt};
  return std::nullopt;
}

}  // namespace

std::optional<double> typical_result(const OpTraits& op, Arguments arguments,
                                     const c10::Stack& results) {
  if (op.custom || results.size() != 1 || !results[0].isTensor()) return std::nullopt;
  const at::Tensor& result = results[0].toTensor();
  if (!on_device(result) || result.numel() == 0) return std::nullopt;
  if (op.name == "aten::fill_.Scalar" && !arguments[1].isComplexDouble()) {
    return arguments[1].toScalar().toDouble();
  }
  if (op.base == "zero_") return 0;
  if (op.base == "sum" && arguments[0].toTensor().scalar_type() == c10::kBool) {
    const at::Tensor& mask = arguments[0].toTensor();
    const std::int64_t summed = mask.numel() / result.numel();
    return block_of(mask).typical * static_cast<double>(summed);
  }
  const bool is_test = op.elementwise || op.base == "all" || op.base == "any";
  if (!is_test || result.scalar_type() != c10::kBool) return std::nullopt;
  try {
    return call_with(op, arguments, c10::kCPU, representative)[0].toTensor().item().toDouble();
  } catch (const c10::Error&) {
    return std::nullopt;
  }
}

bool is_assumed_unchanged(const OpTraits& op, std::size_t argument) {
  if (op.base != "_amp_foreach_non_finite_check_and_unscale_" || argument != 1) return false;
  recorder().assume("No gradient overflows, so GradScaler skips no step.");
  return true;
}

void guess_indices(const OpTraits& op, Arguments arguments, const c10::Stack& results) {
  const auto selection = selection_of(op);
  if (!selection || op.custom) return;
  const at::Tensor& input = arguments[0].toTensor();
  const at::Tensor& indices = results[selection->result].toTensor();
  if (!can_be_known(indices) || indices.numel() == 0 || input.numel() == 0) return;

  const c10::IValue dim = selection->dim_argument ? arguments[*selection->dim_argument] : -1;
  std::int64_t choices = input.numel();
  std::int64_t inner = 1;
  if (dim.isInt() && input.dim() > 0) {
    const std::int64_t axis = c10::maybe_wrap_dim(dim.toInt(), input.dim());
    choices = input.size(axis);
    inner = product(input.sizes().slice(static_cast<std::size_t>(axis) + 1));
  }
  const std::int64_t per_row = indices.numel() / (input.numel() / choices);
  const bool balanced = session().options.routing == Routing::kBalanced;

  // Start from the middle index, so that text generation avoids the end-of-text tokens, which lie
  // at either end of a vocabulary.
  const at::Tensor guessed = at::detail::empty_cpu(indices.sizes(), c10::kLong);
  auto* data = static_cast<std::int64_t*>(guessed.data_ptr());
  for (std::int64_t i = 0; i < indices.numel(); ++i) {
    const std::int64_t row = i / (per_row * inner) * inner + i % inner;
    data[i] = (choices / 2 + i / inner % per_row + (balanced ? row : 0)) % choices;
  }
  set_values(indices, guessed);
  recorder().assume(op.name + " of unknown values " +
                        (balanced ? "picks every index equally often (balanced routing; "
                                    "--routing worst picks the same ones in every row)."
                                  : "picks the same indices in every row (worst-case routing)."),
                    current_site());
}

double guess_for_host(const at::Tensor& tensor) {
  note_guess(
      "The script read values that a trace cannot know, such as loss.item(). It got 1.0 for "
      "floats, 0 for integers, and for comparisons what those values give.");
  return block_of(tensor).typical;
}

void note_guess(const std::string& statement) {
  if (++guesses_this_step > kMaxGuessesPerStep) {
    refuse(
        "it read 200,000 unknown values in one step, and may be waiting for one to change: "
        "give the loop a fixed number of rounds");
  }
  recorder().assume(statement, current_site());
}

void reset_guess_count() { guesses_this_step = 0; }

}  // namespace memplan::tracer
