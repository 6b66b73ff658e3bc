// The kinds of CPU that kernels are generated for.
#pragma once

#include <span>
#include <string_view>

#include "target/target.hpp"

namespace snell {

struct InstructionSet {
  std::string_view name;
  std::string_view architecture;  ///< "x86_64" or "aarch64".
  std::string_view options;       ///< Compiler options, separated by spaces.
  std::string_view features;      ///< The CPU flags that it needs, as /proc/cpuinfo names them.
  int lanes = 4, registers = 16;
  DotUnit dots;

  bool runs_here() const;
};

/// All instruction sets. Within each architecture, the most capable comes first.
std::span<const InstructionSet> instruction_sets();
/// The one that $SNELL_CPU names, else the strongest that runs here.
const InstructionSet& host_instruction_set();

Target describe_cpu(const InstructionSet& set, int threads);
/// The compiler options for building a kernel.
std::vector<std::string> kernel_options(const InstructionSet& set);

}  // namespace snell
