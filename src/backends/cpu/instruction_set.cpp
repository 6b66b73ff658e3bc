#include "backends/cpu/instruction_set.hpp"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <sstream>

#include "backends/prelude/preludes.hpp"
#include "graph/base.hpp"
#include "runtime/system.hpp"

namespace snell {
namespace {

#if defined(__x86_64__)
constexpr std::string_view host_architecture = "x86_64";
#elif defined(__aarch64__)
constexpr std::string_view host_architecture = "aarch64";
#else
constexpr std::string_view host_architecture = "other";
#endif

constexpr DotUnit unsigned_dots{.exist = true}, signed_dots{.exist = true, .takes_signed = true};

#define V3 "avx2 fma f16c bmi1 bmi2 movbe abm"
#define V4 V3 " avx512f avx512bw avx512cd avx512dq avx512vl"
constexpr InstructionSet rows[] = {
    {"avx512-vnni", "x86_64", "-march=x86-64-v4 -mavx512vnni", V4 " avx512_vnni", 16, 32,
     unsigned_dots},
    {"avx512", "x86_64", "-march=x86-64-v4", V4, 16, 32},
    {"avx2-vnni", "x86_64", "-march=x86-64-v3 -mavxvnni", V3 " avx_vnni", 8, 16, signed_dots},
    {"avx2", "x86_64", "-march=x86-64-v3", V3, 8, 16, signed_dots},
    {"sse2", "x86_64", "-march=x86-64"},
    {"neon-dotprod", "aarch64", "-march=armv8.2-a+dotprod", "asimddp", 4, 32, signed_dots},
    {"neon", "aarch64", "-march=armv8-a", "", 4, 32, signed_dots},
    {"generic", "other"}};
#undef V4
#undef V3

std::vector<std::string> words_of(std::string_view text) {
  std::istringstream stream{std::string(text)};
  return {std::istream_iterator<std::string>(stream), {}};
}

}  // namespace

bool InstructionSet::runs_here() const {
  const std::vector<std::string> present = words_of(host_features());
  return architecture == host_architecture &&
         std::ranges::all_of(words_of(features), [&](const std::string& feature) {
           return std::ranges::find(present, feature) != present.end();
         });
}

std::span<const InstructionSet> instruction_sets() { return rows; }

const InstructionSet& host_instruction_set() {
  const std::string wanted = environment("SNELL_CPU");
  std::vector<std::string_view> possible;
  for (const InstructionSet& set : rows) {
    if (!set.runs_here()) continue;
    if (wanted.empty() || wanted == set.name) return set;
    possible.push_back(set.name);
  }
  fail("SNELL_CPU is '{}', but this CPU runs {}", wanted, join(possible, ", "));
}

Target describe_cpu(const InstructionSet& set, int threads) {
  Target target{.units = threads, .lanes = set.lanes, .registers = set.registers, .dots = set.dots};
  target.kind = fmt::format("{}, {}, {} threads", host_model(), set.name, threads);
  std::vector<int> numbers(target.lanes);
  std::iota(numbers.begin(), numbers.end(), 0);
  target.prelude = fmt::format(
      "#define FUNCTION inline __attribute__((always_inline))\n#define LANES {}\n#define "
      "LANE_NUMBERS {{{}}}\n{}{}{}",
      target.lanes, join(numbers, ", "), prelude::scalar, prelude::simd, prelude::bytes);
  target.shared_bytes = 128 << 10;  // On the stack.
  target.cycle_seconds = 1 / 3e9;
  target.issue_rate = 2;
  target.cache_rate = 24;
  target.cache_bytes = 32 << 20;
  target.bandwidth = std::min(15e9 * threads, 100e9);
  target.launch_seconds = 0.5e-6;
  return target;
}

/// FMA contraction is off, so that only Snell's code generator decides where a rounding is skipped.
std::vector<std::string> kernel_options(const InstructionSet& set) {
  return words_of(
      fmt::format("-O2 {} -ffp-contract=off -fno-math-errno -fno-trapping-math "
                  "-fno-tree-vectorize -nostdlib -lm",
                  set.options));
}

}  // namespace snell
