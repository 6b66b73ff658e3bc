// NVIDIA's GPUs as targets.
#include "backends/cuda/cuda.hpp"
#include "backends/cuda/placer.hpp"
#include "backends/prelude/preludes.hpp"
#include "graph/base.hpp"

namespace snell {
namespace {

/// wgmma names each of its sums, so there is a text for each width.
std::string define_wgmma(DType type, int columns) {
  const int count = columns / 2;
  const bool is_half = size_of(type) == 2;
  std::vector<std::string> names;
  std::vector<std::string> bindings;
  for (int i = 0; i < count; i++) {
    names.push_back(fmt::format("%{}", i));
    bindings.push_back(fmt::format("\"+f\"(d[{}])", i));
  }
  const auto define = [&](std::string_view left, const std::string& operands,
                          std::string_view inputs) {
    return fmt::format(
        "template <int TransposedLeft, int Transposed>\n"
        "FUNCTION void product_{0}(f32 (&d)[{1}], {2} a, Tile b, int accumulates) {{\n"
        "  asm volatile(\"{{.reg .pred p; setp.ne.b32 p, %{1}, 0; "
        "wgmma.mma_async.sync.aligned.m64n{3}{8} {{{4}}}, {5};}}\"\n"
        "    : {6}\n    : \"r\"(accumulates), \"l\"(describe(b)), \"n\"(Transposed), {7});\n}}\n",
        name_of(type), count, left, columns, join(names, ", "), operands, join(bindings, ", "),
        inputs,
        fmt::format("k{0}.f32.{1}.{1}", MatrixUnit::depth_bytes / size_of(type),
                    type == DType::F32 ? "tf32" : name_of(type)));
  };
  const int b = count + 1;
  const int a = count + 3;
  const auto transposes = [&](int flag) { return is_half ? fmt::format(", %{}", flag) : ""; };
  return define("Tile",
                fmt::format("%{}, %{}, p, 1, 1{}{}", a, b, transposes(a + 1), transposes(b + 1)),
                R"("l"(describe(a)), "n"(TransposedLeft))") +
         define("Fragment",
                fmt::format("{{%{}, %{}, %{}, %{}}}, %{}, p, 1, 1{}", a, a + 1, a + 2, a + 3, b,
                            transposes(b + 1)),
                R"("r"(a.pair[0]), "r"(a.pair[1]), "r"(a.pair[2]), "r"(a.pair[3]))");
}

/// mma.sync. The depth may be in any order that both operands share, so a lane takes 16 adjacent
/// bytes of a row, which one load from shared memory gives it.
std::vector<Instruction> matrix_instructions(bool hopper) {
  const FragmentLayout sums{{{0, 2}, {0, 4}, {1, 0}, {2, 0}, {4, 0}}, {{0, 1}, {8, 0}}};
  const std::vector<Cell> byte_lanes = {{0, 16}, {0, 32}, {1, 0}, {2, 0}, {4, 0}};
  return {{.function = "multiply_i8",
           .operand = DType::I8,
           .sum = DType::I32,
           .rows = 16,
           .columns = 8,
           .depth = 64,
           .left = {byte_lanes, {{0, 4}, {0, 8}, {8, 0}}},
           .right = {byte_lanes, {{0, 4}, {0, 8}}},
           .sums = sums,
           .rate = hopper ? 2500.0 : 1200.0},
          {.function = "multiply_f64",
           .operand = DType::F64,
           .sum = DType::F64,
           .rows = 16,
           .columns = 8,
           .depth = 8,
           .left = {sums.lane_steps, {{0, 1}, {8, 0}}},
           .right = {sums.lane_steps, {{0, 1}}},
           .sums = sums,
           .rate = hopper ? 128.0 : 64.0}};
}

}  // namespace

Target describe_cuda(const CudaHardware& hardware) {
  const bool hopper = hardware.has_copy_engine();
  return {
      .kind = fmt::format("{}, {} multiprocessors", hardware.name, hardware.multiprocessors),
      .prelude = fmt::format("#define FUNCTION __device__ __forceinline__\n{}{}{}{}{}{}{}",
                             prelude::scalar, prelude::nvidia, prelude::bytes, prelude::threads,
                             hopper ? prelude::hopper : prelude::ampere, prelude::channels,
                             hopper ? prelude::streams : ""),
      .units = hardware.multiprocessors,
      .lanes = 32,
      .lanes_are_threads = true,
      .max_warps = 32,
      .registers = 255,
      .unit_registers = 65536,
      .resident_warps = hardware.resident_threads / 32,
      .shared_bytes = 48 << 10,
      .access_bytes = 16,
      .matrix = {.rate = hopper ? 2048.0 : 600.0,
                 .shared_bytes = hardware.shared_bytes,
                 .trades_registers = hopper,
                 .define = hopper ? define_wgmma : nullptr,
                 .byte_depth = hopper ? 512 : 0},
      .instructions = matrix_instructions(hopper),
      .dots = {.exist = true, .takes_signed = true, .takes_shorts = true, .looks_up_halves = true},
      // A lone job's limit has left its reserve out once.
      .stream = {.shared_bytes = hopper ? (hardware.shared_bytes - reserved_shared_bytes) / 2 : 0,
                 .flight_bytes = 52 << 10},
      .cycle_seconds = 1 / hardware.clock_hertz,
      .issue_rate = 3.5,
      .cache_rate = 40,
      .cache_bytes = hardware.cache_bytes,
      .bandwidth = hardware.bandwidth,
      .memory_latency = 640,
      .launch_seconds = 1.5e-6,
      .job_seconds = 1e-9};
}

}  // namespace snell
