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
                      .part = {"part_{0}({1})"},
                      .store_pack = {"STORE_PACK({0}, {1}, {2}, {0}[]({3}))"},
                      .shared_parameter = {""},
                      .shared_argument = {""},
                      .read_shared = {"read_shared_{0}({1}, {2})"},
                      .write_shared = {"write_shared_{0}({1}, {2}, {3});"},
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
          .whole_barriers = true,
          .missing_types = missing_types(hardware),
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
