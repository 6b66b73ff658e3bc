// Kernels on matrix instructions compute what their graphs mean, under any form and schedule.
#include "graph_builder.hpp"
#include "host_cuda.hpp"
#include "matrix_graphs.hpp"
#include "random_schedules.hpp"

namespace snell {
namespace {

/// The name of a graph, where it goes, and a seed.
class Matrix : public ::testing::TestWithParam<std::tuple<std::string, std::string, uint64_t>> {
 protected:
  const std::string name = std::get<0>(GetParam());
  const std::string kind = std::get<1>(GetParam());
  /// Graphs draw differently from each other, and each takes the types in turn.
  const uint64_t seed = hash_text(name) % 1000 + std::get<2>(GetParam());
  const DType type = std::array{DType::BF16, DType::F16, DType::F32}[seed % 3];
  const std::string_view rule = matrix_rule(name);

  /// So that a persistent job has several tiles to do.
  Target with_few_units(Target target) const {
    target.units = 3;
    target.allows_tf32 = rule != "split-f32";
    return target;
  }
};

auto cases(const std::vector<std::string>& kinds, uint64_t seeds) {
  return ::testing::Combine(::testing::ValuesIn(matrix_graph_names()), ::testing::ValuesIn(kinds),
                            ::testing::ValuesIn(test_seeds(seeds)));
}

std::string case_name(const ::testing::TestParamInfo<Matrix::ParamType>& info) {
  const auto& [name, kind, seed] = info.param;
  return fmt::format("{}_{}_{}", name, kind, seed);
}

using MatrixRun = Matrix;
INSTANTIATE_TEST_SUITE_P(Host, MatrixRun, cases({"host_cuda"}, 1), case_name);
INSTANTIATE_TEST_SUITE_P(Real, MatrixRun, cases({"gpu", "ampere_gpu"}, 3), case_name);

TEST_P(MatrixRun, AgreesWithTheInterpreter) {
  const std::vector<Device> devices = devices_of_kind(kind);
  if (devices.empty()) GTEST_SKIP() << why_missing("gpu");
  for (const Device& device : devices) {
    const Target target = with_few_units(device.backend()->target());
    if (target.instructions.empty()) GTEST_SKIP() << device.name() << " has no matrix instructions";
    if (rule == "split-f32" && !target.instruction_for(DType::BF16))
      GTEST_SKIP() << device.name() << " has no bf16 instructions";
    const RandomGraph random =
        matrix_graph(name, target.instruction_for(type) ? type : DType::F16, device);
    RandomSchedules schedules(random.graph, target, seed, rule,
                              seed % 2 == 0 ? Staged::ByChance : Staged::Anyhow);
    SCOPED_TRACE(schedules.str());
    if (!target.instruction_for(type) && !schedules.uses("matrix"))
      GTEST_SKIP() << "in f16 this graph has no matrix form";
    ASSERT_TRUE(schedules.uses(rule));
    EXPECT_TRUE(schedules.uses("split") || !name.starts_with("split"));
    EXPECT_TRUE(schedules.parse_back());
    const Runner runner = schedules.runner(device, true);
    // Sizes between the ends, the least and the greatest.
    for (uint64_t draw = random.symbol_ranges.empty() ? 3 : 1; draw <= 3; draw++)
      ASSERT_TRUE(agrees(random, runner, draw));
  }
}

/// The rows of mma.sync that other GPUs have, and a target without rings, as Vulkan's is.
using OnWarps = Matrix;
INSTANTIATE_TEST_SUITE_P(Host, OnWarps,
                         ::testing::Combine(::testing::Values("product_tt", "unaligned",
                                                              "causal_attention",
                                                              "parts_in_blocks"),
                                            ::testing::Values("rings", "threads"),
                                            ::testing::ValuesIn(test_seeds(1))),
                         case_name);

TEST_P(OnWarps, AgreesWithTheInterpreter) {
  CudaHardware ampere = h200();
  ampere.capability = 80;
  Target target = with_few_units(host_cuda().backend()->target());
  target.instructions = describe_cuda(ampere).instructions;
  if (kind == "threads") target.rings = {};
  const RandomGraph random = matrix_graph(name, type, host_cuda());
  RandomSchedules schedules(random.graph, target, seed, rule);
  SCOPED_TRACE(schedules.str());
  ASSERT_TRUE(schedules.uses(rule));
  EXPECT_TRUE(agrees(random, schedules.runner(host_cuda(), true), 3));
}

/// Each job has several tiles. The last has no rows for its later groups, and the last panel of
/// the columns is not whole.
TEST(LaggingGroups, AgreeWithTheInterpreterInRaggedTiles) {
  std::vector<Device> devices = devices_of_kind("gpu");
  devices.push_back(host_cuda());
  for (const Device& device : devices) {
    Target target = device.backend()->target();
    const Instruction* instruction = target.instruction_for(DType::BF16);
    if (!instruction || !instruction->is_asynchronous) continue;
    target.units = 2;
    GraphBuilder b(device);
    const Tensor x = b.input({600, 192}, DType::BF16);
    b.output(tanh(linear(x, b.input({72, 192}, DType::BF16))));
    RandomSchedules schedules(b.result.graph, target, 0, "matrix");
    schedules.pin("f1 i0:w12r2l8 i1:r10l4v2 k2:r8l4v2 x0:q3 x1:q3 x2:q2 p o");
    EXPECT_TRUE(agrees(b.result, schedules.runner(device, true), 0));
  }
}

TEST(LaggingGroups, AreRefusedAroundAnInnerFoldWhoseRingTheyWouldHoldUp) {
  GraphBuilder b(host_cuda());
  const Tensor x = b.input({128, 1, 64}, DType::BF16), centres = b.input({1, 48, 64}, DType::BF16);
  b.output(linear(sum(abs(x - centres), {2}), b.input({64, 48}, DType::BF16)));
  RandomSchedules schedules(b.result.graph, host_cuda().backend()->target(), 0, "matrix");
  const std::string schedule = "f1 i0:w8r2l8 i1:r8l4v2 k2:r2l4v2 k3:r8 x1:q2 x3:q3 p";
  EXPECT_NO_THROW(schedules.pin(schedule));
  EXPECT_THROW(schedules.pin(schedule + " o"), Error);
}

TEST(RowsThatStartWithinSectors, AgreeWithTheInterpreter) {
  std::vector<Device> devices = devices_of_kind("gpu");
  devices.push_back(host_cuda());
  for (const Device& device : devices) {
    const Instruction* instruction = device.backend()->target().instruction_for(DType::BF16);
    if (!instruction || !instruction->is_asynchronous) continue;
    // A thread stores one element at a time, or two.
    for (const int64_t columns : {131, 134}) {
      GraphBuilder b(device);
      const Tensor x = b.input({150, 64}, DType::BF16);
      b.output(linear(x, b.input({columns, 64}, DType::BF16)));
      RandomSchedules schedules(b.result.graph, device.backend()->target(), 0, "matrix");
      schedules.pin("f1 i0:w4r2l8 i1:r16l4v2 k2:r8l4v2 x0:q2 x1:q2 x2:m1 p");
      EXPECT_TRUE(agrees(b.result, schedules.runner(device, true), 0)) << columns;
    }
  }
}

/// They have different numbers of warps, and only one has a ring of constants.
TEST(ProductsWithRings, ShareALaunch) {
  std::vector<Device> devices = devices_of_kind("gpu");
  devices.push_back(host_cuda());
  for (const Device& device : devices) {
    Target target = device.backend()->target();
    const Instruction* instruction = target.instruction_for(DType::BF16);
    if (!instruction || !instruction->is_asynchronous) continue;
    target.units = 3;
    GraphBuilder b(device);
    const Tensor x = b.input({16, 128}, DType::BF16);
    b.output(linear(x, b.constant({520, 128}, DType::BF16)));
    b.output(linear(x, b.input({136, 128}, DType::BF16)));
    RandomSchedules schedules(b.result.graph, target, 0, "matrix");
    schedules.pin(
        "f1 i0:r2l4v2 i1:w8r2l8 k2:r8l4v2 x0:q2 x1:q2 p | f1 i0:r2l4v2 i1:w4r2l8 k2:r8l4v2 x0:q3 "
        "x1:q3 p");
    EXPECT_EQ(schedules.sources().size(), 1);
    EXPECT_TRUE(agrees(b.result, schedules.runner(device, true), 0));
  }
}

TEST(JobOrder, ProductsThatShareTheLargestOperandAreNeighbours) {
  Graph graph;
  const auto input = [&](const char* name) {
    return graph.input(name, {2, 4, 1024, 64}, DType::F16);
  };
  const Tensor scores = matmul(input("q"), transpose(input("k"), 2, 3));
  graph.output("y", matmul(scores * graph.input("b", {4, 1024, 1024}, DType::F16), input("v")));
  const Target target = describe_cuda(h200());
  Space space(target);
  const Plan plan = make_plan(graph, [&](const Kernel& kernel) { return space.cost(kernel); });
  const Step& step = plan.steps.back();
  const Nest nest(space.form(*step.kernels[0], space.first(step)[0]), 0);
  ASSERT_EQ(nest.job_order.size(), 4);
  EXPECT_EQ(nest.axes[nest.job_order[0]].length, 4);
  EXPECT_EQ(nest.axes[nest.job_order[1]].length, 2);
}

using MatrixSource = Matrix;
INSTANTIATE_TEST_SUITE_P(Nvrtc, MatrixSource, cases({"either"}, 1), case_name);

TEST_P(MatrixSource, Builds) {
  CudaHardware hardware = h200();
  // SNELL_TEST_SEEDS=0:9 builds every graph for both.
  hardware.capability = seed / 3 % 3 == 0 ? 80 : 90;
  const Target target = with_few_units(describe_cuda(hardware));
  RandomSchedules schedules(matrix_graph(name, type, host_cuda()).graph, target, seed, rule);
  ASSERT_TRUE(schedules.uses(rule));
  std::vector<std::string> sources = schedules.sources();
  std::erase_if(sources,
                [](const std::string& source) { return source.find("mma_") == std::string::npos; });
  expect_nvrtc_builds(sources, hardware);
}

}  // namespace
}  // namespace snell
