// NVIDIA's GPUs as targets.
#include "backends/cuda/cuda.hpp"
#include "backends/cuda/placer.hpp"
#include "backends/prelude/preludes.hpp"
#include "graph/base.hpp"

namespace snell {
namespace {

/// wgmma names each of its sums, so there is a text for each width.
std::string define_wgmma(const Instruction& row, const std::string& function,
                         const Instruction::Call& call) {
  const int count = call.columns / 2;
  std::vector<std::string> names;
  std::vector<std::string> bindings;
  for (int i = 0; i < count; i++) {
    names.push_back(fmt::format("%{}", i));
    bindings.push_back(fmt::format("\"+f\"(d[{}])", i));
  }
  const auto describe = [&](std::string_view name, bool transposed) {
    return fmt::format("\"l\"(describe<{:d}, {}>({}))", transposed, size_of(row.operand), name);
  };
  // The two words that `pair_f32` makes are the first and the third of a fragment.
  const std::string_view words = row.operand == DType::F32 ? "u32 a0, u32 a2, u32 a1, u32 a3"
                                                           : "u32 a0, u32 a1, u32 a2, u32 a3";
  const int a = count + 2;
  const std::string left = call.left_in_registers
                               ? fmt::format("{{%{}, %{}, %{}, %{}}}", a, a + 1, a + 2, a + 3)
                               : fmt::format("%{}", a);
  std::string flags;
  if (row.transposes && !call.left_in_registers)
    flags += fmt::format(", {:d}", call.left_transposed);
  if (row.transposes) flags += fmt::format(", {:d}", call.right_transposed);
  return fmt::format(
      "FUNCTION void {0}(f32 (&d)[{1}], int accumulates, Tile b, {2}) {{\n"
      "  asm volatile(\"{{.reg .pred p; setp.ne.b32 p, %{1}, 0; "
      "wgmma.mma_async.sync.aligned.m64n{3}k{4}.f32.{5}.{5} {{{6}}}, {7}, %{8}, p, 1, 1{9};}}\"\n"
      "    : {10}\n    : \"r\"(accumulates), {11}, {12});\n}}\n",
      function, count, call.left_in_registers ? words : "Tile a", call.columns, row.depth,
      row.operand == DType::F32 ? "tf32" : name_of(row.operand), join(names, ", "), left, count + 1,
      flags, join(bindings, ", "), describe("b", call.right_transposed),
      call.left_in_registers ? R"("r"(a0), "r"(a1), "r"(a2), "r"(a3))"
                             : describe("a", call.left_transposed));
}

std::string define_mma(const Instruction& row, const std::string& function,
                       const Instruction::Call& call) {
  const std::string shape =
      fmt::format("{}, {:d}, {:d}", call.rows / 16, call.left_transposed, call.right_transposed);
  if (row.operand == DType::F64)
    return fmt::format("#define {} mma_f64_tile<{}>\n", function, shape);
  return fmt::format("#define {} mma_tile<of_{}, {}, {}, {:d}, {:d}>\n", function,
                     name_of(row.operand), size_of(row.operand), shape, call.left_truncated,
                     call.right_truncated);
}

/// Each warp holds 16 rows of 8 sums: lane l has rows l / 4 and l / 4 + 8, and the two columns from
/// 2 * (l % 4).
std::vector<Instruction> matrix_instructions(bool hopper) {
  using enum DType;
  const auto mma = [](DType operand, DType sum, int depth, double rate) {
    return Instruction{.name = "mma",
                       .operand = operand,
                       .sum = sum,
                       .depth = depth,
                       .rows = {.registers = 2, .lanes = 8},
                       .columns = {.lanes = 4, .vector = 2},
                       .rate = rate,
                       .define = define_mma,
                       .swizzles = true,
                       .transposes = size_of(operand) == 2 || operand == F64,
                       .takes_registers = size_of(operand) == 2 || operand == F32};
  };
  const auto wgmma = [&](DType operand, int depth, double rate) {
    Instruction row = mma(operand, F32, depth, rate);
    row.name = "wgmma";
    row.define = define_wgmma;
    row.is_asynchronous = true;
    row.warps = 4;
    row.longest_sum = is_byte_float(operand) ? 512 : 0;
    return row;
  };
  if (!hopper) {
    return {mma(F16, F32, 16, 600), mma(BF16, F32, 16, 600), mma(F32, F32, 8, 300),
            mma(I8, I32, 32, 1200), mma(F64, F64, 16, 64)};
  }
  return {wgmma(F16, 16, 2048),  wgmma(BF16, 16, 2048), wgmma(F32, 8, 1024),
          wgmma(E4M3, 32, 4096), wgmma(E5M2, 32, 4096), mma(I8, I32, 32, 2500),
          mma(F64, F64, 16, 128)};
}

}  // namespace

Target describe_cuda(const CudaHardware& hardware) {
  const bool hopper = hardware.has_copy_engine();
  // A lone job's limit has left its reserve out once.
  const int half_shared_bytes = (hardware.shared_bytes - reserved_shared_bytes) / 2;
  return {
      .kind = fmt::format("{}, {} multiprocessors", hardware.name, hardware.multiprocessors),
      .prelude =
          fmt::format("#define FUNCTION __device__ __forceinline__\n{}{}{}{}{}{}{}{}{}",
                      prelude::scalar, prelude::nvidia, prelude::bytes, prelude::threads,
                      hopper ? prelude::hopper : prelude::ampere, prelude::mma, prelude::rings,
                      hopper ? prelude::streams : "", hopper ? prelude::chains : ""),
      .units = hardware.multiprocessors,
      .lanes = 32,
      .lanes_are_threads = true,
      .max_warps = 32,
      .registers = 255,
      .unit_registers = 65536,
      .resident_warps = hardware.resident_threads / 32,
      .shared_bytes = 48 << 10,
      .access_bytes = 16,
      .atomic_bytes = 8,
      .instructions = matrix_instructions(hopper),
      .dots = {.exist = true, .takes_signed = true, .takes_shorts = true, .looks_up_halves = true},
      .rings = {.shared_bytes = hardware.shared_bytes,
                .half_shared_bytes = half_shared_bytes,
                .trades_registers = hopper},
      .streams = {.shared_bytes = hopper ? half_shared_bytes : 0, .flight_bytes = 52 << 10},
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
