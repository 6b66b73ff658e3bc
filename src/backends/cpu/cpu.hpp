// The CPU: kernels are built by the system's C++ compiler, and run on a pool of threads.
#pragma once

#include <optional>

#include "runtime/backend.hpp"

namespace snell {

/// By default, with the instruction set that suits this machine.
std::shared_ptr<Backend> open_cpu(int threads,
                                  std::optional<std::string_view> instruction_set = {});

/// $SNELL_CXX, else the first of c++, g++ and clang++. Throws Error if there is none.
std::string find_host_compiler();
/// Builds a shared library. Throws Error with the compiler's message.
std::string compile_for_host(const std::string& source, const std::vector<std::string>& options,
                             const std::string& compiler = find_host_compiler());

}  // namespace snell
