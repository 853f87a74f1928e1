#include "runtime/cuda_driver.h"

#include <dlfcn.h>

#include <string>

#include "core/errors.h"

namespace memplan::runtime::cuda {

void* find_function(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) {
    throw Unsupported("this needs a GPU, and the CUDA driver (libcuda.so.1) is not installed");
  }
  void* function = dlsym(library, name);
  if (function == nullptr) {
    throw Unsupported(std::string("the CUDA driver lacks ") + name + ": it must be 11.2 or later");
  }
  return function;
}

void check(int status, const char* name) {
  // kDeinitialized is no error: at exit, the driver shuts down before the last destructors run.
  if (status == kSuccess || status == kDeinitialized) return;
  const char* text = nullptr;
  const bool known = Function<int, const char**>("cuGetErrorString").status(status, &text) == 0;
  const std::string message = std::string(name) + " failed: " + (known ? text : "unknown error") +
                              " (" + std::to_string(status) + ")";
  if (status == kOutOfMemory) throw OutOfMemory(message);
  throw Error(message);
}

}  // namespace memplan::runtime::cuda
