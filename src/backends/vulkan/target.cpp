// A Vulkan device as a target.
#include <algorithm>

#include "backends/prelude/preludes.hpp"
#include "backends/vulkan/vulkan.hpp"
#include "graph/base.hpp"
#include "target/syntax.hpp"

namespace snell {
namespace {

/// `precise` turns FMA contraction off, so that only Snell's code generator decides where a
/// rounding is skipped.
constexpr Syntax glsl{.constant = {"precise {0} {1} = {2};"},
                      .real = {"{0}({1:#}lf)"},
                      .logical = {"bool(u32({0}) {1} u32({2}))"},
                      .instance = {"{0}_{1}"},
                      .parameter_type = {"u64"},
                      .as_pointer = {"{1}"},
                      .retyped = {"{1}"},
                      .address_type = {"u64"},
                      .advanced = {"{0} + u64(i64({1}) * {2})"},
                      .load = {"load_{0}({1})"},
                      .store = {"store_{0}({1}, {2});"},
                      .pack_type = {"uvec4"},
                      .load_pack = {"load_pack_{3}({2})"},
                      .part = {"part_{0}({1}, {2})"},
                      .store_pack = {"STORE_PACK({0}, {1}, {2}, {0}[]({3}))"},
                      .copy_pack = {"store_pack_{0}({1}, {2});"},
                      .shared_parameter = {""},
                      .shared_argument = {""},
                      .shared_address = {"i32({1}) + {2}"},
                      .argument = {"ARGUMENT({0})"},
                      .entry = {"void run_job(i64 job, i32 thread)"}};

std::string prelude_for(const VulkanHardware& hardware) {
  std::string text = fmt::format(
      "#version 460\n#define LANES {}\n#define PUSHED {}\n#define HAS_DOTS {:d}\n#define "
      "KEEPS_NANS {:d}\n{}{}",
      hardware.lanes, hardware.pushed_arguments(), hardware.has_dots, hardware.keeps_nans,
      prelude::glsl, prelude::glsl_floats);
  // GLSL has no templates, so each instance of the prelude's generic functions is a macro.
  for (int type = 0; type <= static_cast<int>(DType::F64); type++) {
    text +=
        fmt::format("#define convert_{0} {0}\n#define bitcast_{0}(x) from_word_{0}(bits_of(x))\n",
                    name_of(static_cast<DType>(type)));
  }
  for (int distance = 1; distance < hardware.lanes; distance *= 2)
    text += fmt::format("#define swap_lanes_{0}(x) swap_lanes(x, {0})\n", distance);
  return text;
}

/// A macro that loads each fragment of a warp's tile once, and multiplies each pair of them.
std::string define_cooperative(const Instruction&, const std::string& function,
                               const Instruction::Call& call) {
  std::string parameters = call.left_in_registers ? "" : ", left", body;
  for (int block = 0; block < call.rows / 16; block++) {
    const std::string words = fmt::format("w{0}_0, w{0}_1, w{0}_2, w{0}_3", block);
    if (call.left_in_registers) parameters += ", " + words;
    body += call.left_in_registers ? fmt::format("LEFT a{} = left_of({}); ", block, words)
                                   : fmt::format("LEFT a{} = left_{:d}(left, {}); ", block,
                                                 call.left_transposed, 16 * block);
  }
  for (int column = 0; column < call.columns; column += 8) {
    body +=
        fmt::format("\\\n  RIGHT b{0} = right_{1:d}(right, {0}); ", column, call.right_transposed);
    for (int block = 0; block < call.rows / 16; block++) {
      body += fmt::format("MULTIPLY(d, {}, accumulates, a{}, b{}) ",
                          (block * call.columns + column) / 2, block, column);
    }
  }
  return fmt::format("{}#define {}(d, accumulates, right{}) {{ {}}}\n", prelude::glsl_matrices,
                     function, parameters, body);
}

/// Vulkan does not say which lane holds which sum. These are NVIDIA's places, and the backend
/// checks them on the device before it loads a kernel that relies on them.
std::vector<Instruction> matrix_instructions(const VulkanHardware& hardware) {
  if (!hardware.has_matrices) return {};
  return {{.name = "cooperative",
           .operand = DType::F16,
           .sum = DType::F32,
           .depth = 16,
           .rows = {.registers = 2, .lanes = 8},
           .columns = {.lanes = 4, .vector = 2},
           .rate = 1200,
           .define = define_cooperative,
           .transposes = true,
           .takes_registers = true}};
}

std::vector<DType> missing_types(const VulkanHardware& hardware) {
  std::vector<DType> missing;
  for (int number = static_cast<int>(DType::F64); number >= 0; number--) {
    const auto type = static_cast<DType>(number);
    if ((size_of(type) == 1 && !hardware.has_8_bits) ||
        (size_of(type) == 2 && !hardware.has_16_bits) || (type == DType::F64 && !hardware.has_f64))
      missing.push_back(type);
  }
  return missing;
}

}  // namespace

std::string matrix_layout_check() {
  return std::string(prelude::glsl_matrices) + R"(
void run_job(i64 job, i32 thread) {
  // Left is 16 * row + depth. Right picks depth `column`, and 256 times the one 8 further on.
  for (i32 i = thread; i < 128; i += 32) {
    const i32 own = i / 8, depth = i % 8 * 2;
    store_u32(4 * i, pair_f16(16 * own + depth, 16 * own + depth + 1));
    const f32 weight = own / 2 % 4 != depth / 2 % 4 ? 0 : depth < 8 ? 1 : 256;
    store_u32(512 + 4 * i, own % 2 == 0 ? pair_f16(weight, 0) : pair_f16(0, weight));
  }
  barrier();
  const i32 first = thread / 4 * 16 + thread % 4 * 2;
  const LEFT made = left_of(pair_f16(first, first + 1), pair_f16(first + 128, first + 129),
                            pair_f16(first + 8, first + 9), pair_f16(first + 136, first + 137));
  const RIGHT right = right_0(tile(512, 0, 0, 32), 0);
  f32 d[8] = {1, 2, 3, 4, 1, 2, 3, 4};
  MULTIPLY(d, 0, true, left_0(tile(0, 0, 0, 32), 0), right)
  MULTIPLY(d, 4, true, made, right)
  for (i32 i = 0; i < 8; i++) {
    if (d[i] != 257 * (first + i % 4 / 2 * 128 + i % 2) + 2049 + i % 4) store_u32(ARGUMENT(0), 1);
  }
}
ENTRY(32, 1024)
)";
}

/// Vulkan reports limits, but no speeds. The speeds here are those of a typical GPU's compute unit,
/// and serve only to rank candidates.
Target describe_vulkan(const VulkanHardware& hardware) {
  const int units = hardware.units > 0 ? hardware.units : hardware.is_discrete ? 48 : 12;
  const int resident = hardware.resident_threads > 0 ? hardware.resident_threads : 1024;
  return {.kind = fmt::format("{}, Vulkan", hardware.name),
          .prelude = prelude_for(hardware),
          .syntax = &glsl,
          .units = units,
          .lanes = hardware.lanes,
          .lanes_are_threads = true,
          .max_warps = std::min(hardware.max_threads / hardware.lanes, 32),
          .registers = 255,
          .unit_registers = 65536,
          .resident_warps = resident / hardware.lanes,
          .shared_bytes = hardware.shared_bytes,
          .access_bytes = 16,
          .atomic_bytes = 4,
          .whole_barriers = true,
          .missing_types = missing_types(hardware),
          .instructions = matrix_instructions(hardware),
          .dots = {.exist = hardware.has_dots, .takes_signed = true},
          .cycle_seconds = 1 / 1.9e9,
          .issue_rate = 112.0 / std::max(hardware.lanes, 32),
          .cache_rate = 40,
          .cache_bytes = units * 400e3,
          .bandwidth = units * 25e9,
          .memory_latency = 640,
          .launch_seconds = 3e-6,
          .job_seconds = 1e-9,
          .load_seconds = 4,
          .slows_when_idle = hardware.is_discrete};
}

}  // namespace snell
