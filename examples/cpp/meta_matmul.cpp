// Asks what one matrix product allocates on an H100, with no GPU.
#include <ATen/ops/empty.h>

#include <iostream>

#include "meta_tensor/meta_tensor.h"

using memplan::MetaTensor;

int main() try {
  const at::Tensor wide = at::empty({2048, 4096}, at::kBFloat16);
  const MetaTensor strided(wide.slice(1, 0, 4096, 2));
  const MetaTensor weight(at::empty({2048, 1024}, at::kBFloat16));
  MetaTensor::reset_peak_memory();
  const memplan::Bytes before = MetaTensor::current_memory();
  const at::Tensor product = strided.mm(weight);
  std::cout << product.sizes() << " took " << MetaTensor::current_peak_memory() - before << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
