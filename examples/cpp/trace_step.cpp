// Predicts the memory of three training steps written in LibTorch, with no GPU.
#include <ATen/ops/gelu.h>
#include <ATen/ops/randn.h>
#include <c10/core/GradMode.h>

#include <iostream>

#include "memory/prediction.h"
#include "tracer/tracer.h"

namespace tracer = memplan::tracer;

int main() try {
  const memplan::GpuProfile& gpu = memplan::find_gpu("h100");
  tracer::start({.gpu = gpu});

  std::vector<at::Tensor> weights;
  for (const char* name : {"first", "second"}) {
    weights.push_back(at::randn({4096, 4096}, at::kCUDA).requires_grad_());
    tracer::label(weights.back(), memplan::Category::kParameter, name);
  }
  for (int step = 0; step < 3; ++step) {
    const at::Tensor batch = at::randn({8192, 4096}, at::kCUDA);
    at::gelu(batch.mm(weights[0])).mm(weights[1]).square().mean().backward();

    tracer::begin_update();
    const c10::AutoGradMode no_grad(false);
    for (const at::Tensor& weight : weights) {
      tracer::label(weight.grad(), memplan::Category::kGradient);
      weight.sub_(weight.grad(), 0.01);
      weight.mutable_grad().reset();
    }
    tracer::end_step();
  }

  const memplan::Trace trace = tracer::snapshot();
  const memplan::Prediction prediction =
      memplan::predict(trace, memplan::parse_allocator_config("", trace.torch),
                       {gpu.total_memory, gpu.context, gpu.context_margin});
  std::cout << memplan::verdict_name(prediction.verdict) << ", reserving "
            << prediction.stats.reserved.peak << " bytes\n";
  for (std::size_t i = 0; i < memplan::kCategoryCount; ++i) {
    std::cout << memplan::category_name(static_cast<memplan::Category>(i)) << ": "
              << prediction.peak.bytes.at(i) << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
