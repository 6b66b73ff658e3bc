#include "backends/cuda/driver.hpp"

#include "graph/base.hpp"
#include "runtime/system.hpp"

namespace snell::driver {

void* find(const char* name) {
  static void* const library = open_library("libcuda.so.1");
  if (!library) fail("there is no NVIDIA driver (libcuda.so.1)");
  void* function = find_symbol(library, name);
  if (!function) fail("the NVIDIA driver is too old: it lacks {}", name);
  return function;
}

void check(int status, std::string_view name) {
  if (status == 0) return;
  const char* text = nullptr;
  attempt("cuGetErrorString", status, &text);
  fail("CUDA: {} failed: {} (error {})", name, text ? text : "unknown error", status);
}

}  // namespace snell::driver
