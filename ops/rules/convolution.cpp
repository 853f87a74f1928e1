#include "ops/rules/rules.h"

namespace memplan::rules {
namespace {

TensorSpec result_of(Sketch& s, const Dims& padding, const Dims& stride, const Dims& dilation,
                     const Dims* output_padding, std::int64_t groups, bool any_layout) {
  const TensorSpec& input = s.tensor(0);
  const TensorSpec& weight = s.tensor(1);
  Dims sizes{input.size(0), output_padding != nullptr ? weight.size(1) * groups : weight.size(0)};
  for (std::size_t i = 0; i + 2 < input.sizes.size(); ++i) {
    const std::int64_t reach = dilation.at(i) * (weight.sizes.at(i + 2) - 1) + 1;
    const std::int64_t length = input.sizes[i + 2];
    sizes.push_back(output_padding != nullptr
                        ? (length - 1) * stride.at(i) - 2 * padding.at(i) + reach +
                              output_padding->at(i)
                        : (length + 2 * padding.at(i) - reach) / stride.at(i) + 1);
  }
  const bool last = any_layout && input.dtype != DType::kF64 &&
                    (input.suggests_channels_last() || weight.suggests_channels_last());
  return last ? TensorSpec::channels_last(input.dtype, sizes)
              : TensorSpec::contiguous(input.dtype, sizes);
}

}  // namespace

void add_convolution(Table& table) {
  add(table, {"cudnn_convolution"}, [](Sketch& s) {
    s.output(0, result_of(s, s.argument(2).dims(), s.argument(3).dims(), s.argument(4).dims(),
                          nullptr, 1, true));
  });
  add(table, {"cudnn_convolution_transpose"}, [](Sketch& s) {
    const Dims extra = s.argument(3).dims();
    s.output(0, result_of(s, s.argument(2).dims(), s.argument(4).dims(), s.argument(5).dims(),
                          &extra, s.argument(6).integer(), true));
  });
  add(table, {"_conv_depthwise2d", "conv_depthwise3d"}, [](Sketch& s) {
    s.output(0, result_of(s, s.argument(5).dims(), s.argument(4).dims(), s.argument(6).dims(),
                          nullptr, 1, false));
  });
}

}  // namespace memplan::rules
