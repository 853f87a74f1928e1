#include "ops/rules/reduce_kernel.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>

namespace memplan::rules {
namespace {

constexpr std::int64_t kMaxThreads = 512;
constexpr std::int64_t kWarp = 32;

struct Axis {
  std::int64_t size = 1;
  std::int64_t stride = 0;         // of the input
  std::int64_t output_stride = 0;  // 0 where reduced
};

// The loop nest as TensorIterator arranges it: reduced axes first, fastest first, neighbours fused.
struct Loops {
  std::vector<Axis> axes;
  std::int64_t offset = 0;
  Bytes item = 0;

  [[nodiscard]] std::int64_t count(bool reduced) const {
    std::int64_t total = 1;
    for (const Axis& axis : axes) total *= (axis.output_stride == 0) == reduced ? axis.size : 1;
    return total;
  }

  [[nodiscard]] bool needs_64_bits() const {
    Bytes last = 1;
    for (const Axis& axis : axes) last += (axis.size - 1) * axis.stride * item;
    return std::max(last, count(true) * count(false)) > std::numeric_limits<std::int32_t>::max();
  }

  void fuse() {
    std::vector<Axis> fused;
    for (const Axis& axis : axes) {
      if (axis.size == 1) continue;
      if (!fused.empty() && fused.back().size * fused.back().stride == axis.stride &&
          fused.back().size * fused.back().output_stride == axis.output_stride) {
        fused.back().size *= axis.size;
      } else {
        fused.push_back(axis);
      }
    }
    axes = std::move(fused);
  }
};

Loops arrange(const TensorSpec& input, const Dims& dims) {
  Loops loops{.axes = {}, .offset = input.offset, .item = item_bytes(input.dtype)};
  std::int64_t output_stride = 1;
  for (std::int64_t dim = input.rank() - 1; dim >= 0; --dim) {
    const bool reduced = dims.empty() || std::any_of(dims.begin(), dims.end(), [&](std::int64_t d) {
                           return input.axis(d) == input.axis(dim);
                         });
    loops.axes.push_back({input.size(dim), input.stride(dim), reduced ? 0 : output_stride});
    if (!reduced) output_stride *= input.size(dim);
  }
  std::stable_sort(loops.axes.begin(), loops.axes.end(), [](const Axis& a, const Axis& b) {
    return std::pair(a.output_stride, a.stride) < std::pair(b.output_stride, b.stride);
  });
  loops.fuse();
  return loops;
}

std::int64_t threads_for(std::int64_t work, std::int64_t most) {
  const auto floor = std::bit_floor(static_cast<std::uint64_t>(std::max<std::int64_t>(work, 1)));
  return std::min(static_cast<std::int64_t>(floor), most);
}

// How many neighbouring outputs one thread makes: 4, 2 or 1, as the alignments allow.
std::int64_t output_vector_width(const Loops& loops, std::size_t first_kept) {
  std::int64_t width = std::gcd<std::int64_t>(4, loops.offset);
  for (std::size_t i = 0; i < loops.axes.size(); ++i) {
    width = std::gcd(width, i == first_kept ? loops.axes[i].size : loops.axes[i].stride);
  }
  return width;
}

// When there are too few outputs to fill the GPU, several thread blocks share each one. They
// combine their partial results in a buffer, guarded by one semaphore for each column of thread
// blocks.
void launch(Sketch& s, const Loops& loops, Accumulation accumulation) {
  const std::int64_t outputs = loops.count(false);
  const std::int64_t inputs = loops.count(true);
  if (inputs == 1) return;
  const auto reduced_axes = static_cast<std::size_t>(std::count_if(
      loops.axes.begin(), loops.axes.end(), [](const Axis& a) { return a.output_stride == 0; }));
  const bool lanes_reduce =
      reduced_axes == loops.axes.size() || loops.axes[0].stride < loops.axes[reduced_axes].stride;

  std::int64_t across = lanes_reduce ? inputs : outputs;
  std::int64_t outputs_per_thread = 1;
  if (lanes_reduce && loops.axes[0].stride == 1 && inputs >= 128 && reduced_axes == 1) {
    across /= accumulation.vector_width;
  } else if (!lanes_reduce && loops.axes[reduced_axes].stride == 1) {
    outputs_per_thread = output_vector_width(loops, reduced_axes);
    across /= outputs_per_thread;
  }
  const std::int64_t most = kMaxThreads / outputs_per_thread;
  const std::int64_t height =
      threads_for(lanes_reduce ? outputs : inputs, most / threads_for(across, kWarp));
  const std::int64_t width = threads_for(across, most / height);

  const std::int64_t per_thread = ceil_div(inputs, height * (lanes_reduce ? width : 1));
  const std::int64_t columns = ceil_div(outputs / outputs_per_thread, lanes_reduce ? 1 : width);
  const GpuProfile& gpu = s.target().gpu;
  const std::int64_t resident =
      gpu.multiprocessors * (gpu.threads_per_multiprocessor / (width * height));
  if (per_thread < 256 || columns > resident) return;
  const std::int64_t sharers = std::max(
      std::min(ceil_div(resident, columns), ceil_div(per_thread, 16)), ceil_div(per_thread, 256));
  if (sharers == 1) return;
  const Buffer partial_results = s.temporary(accumulation.bytes * outputs * sharers *
                                             (lanes_reduce ? 1 : width * outputs_per_thread));
  s.scratch(4 * columns);
}

// Kernels index with 32 bits, so a larger input is halved along its longest axis until it fits.
void launch_in_parts(Sketch& s, Loops loops, Accumulation accumulation) {
  if (!loops.needs_64_bits()) {
    launch(s, loops, accumulation);
    return;
  }
  const auto longest =
      std::max_element(loops.axes.rbegin(), loops.axes.rend(), [](const Axis& a, const Axis& b) {
        return std::pair((a.size - 1) * a.stride, a.size) <
               std::pair((b.size - 1) * b.stride, b.size);
      });
  const std::int64_t whole = longest->size;
  for (const std::int64_t part : {whole / 2, whole - whole / 2}) {
    longest->size = part;
    Loops half = loops;
    half.fuse();
    launch_in_parts(s, std::move(half), accumulation);
    loops.offset += part * longest->stride;
  }
}

}  // namespace

void reduce_kernel(Sketch& s, const TensorSpec& input, const Dims& dims,
                   Accumulation accumulation) {
  if (input.numel() == 0) return;
  const Loops loops = arrange(input, dims);
  const bool buffered = loops.needs_64_bits() && !accumulation.fits_in_output;
  const Buffer running = s.temporary(buffered ? loops.count(false) * accumulation.bytes : 0);
  launch_in_parts(s, loops, accumulation);
}

void sum_kernel(Sketch& s, const TensorSpec& input, const Dims& dims) {
  const bool half = is_half(input.dtype);
  reduce_kernel(s, input, dims, {item_bytes(accumulator(input.dtype)), half ? 8 : 4, !half});
}

}  // namespace memplan::rules
