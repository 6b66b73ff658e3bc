// Operands that go through shared memory keep their meaning, whatever computes them.
#include "graph_builder.hpp"
#include "host_cuda.hpp"
#include "random_schedules.hpp"
#include "snell/ops.hpp"

namespace snell {
namespace {

const std::map<std::string, Tensor (*)(GraphBuilder&)> staged_programs = {
    {"ragged_product",
     [](GraphBuilder& b) {
       const Dim depth = b.symbol(77);
       const Tensor x = b.input({b.symbol(45), depth});
       return matmul(x, b.input({depth, 37}));
     }},
    {"transposed_batch",
     [](GraphBuilder& b) {
       const Tensor x = transpose(b.input({2, 48, 32}, DType::F64), 1, 2);
       return linear(x, b.constant({24, 48}, DType::F64));
     }},
    {"padded_convolution",
     [](GraphBuilder& b) {
       const Tensor x = b.input({2, 6, 7, 9});
       return conv2d(x, b.input({12, 6, 3, 3}), {}, {.padding = {1}});
     }},
    {"looked_up_integers",
     [](GraphBuilder& b) {
       const Tensor table = b.constant({30, 40}, DType::I8);
       const Tensor rows = to(embedding(b.indices({20}, 30), table), DType::I32);
       return matmul(rows, to(b.input({40, 16}, DType::I8), DType::I32));
     }},
    {"farthest_apart",
     [](GraphBuilder& b) {
       const Tensor x = b.input({20, 1, 50});
       return amax(abs(x - b.input({24, 50})), 2);
     }},
    {"triangular_product",
     [](GraphBuilder& b) {
       const Tensor x = tril(b.input({70, 70}));
       return matmul(x, b.input({70, 20}));
     }},
    {"transposed_sum",
     [](GraphBuilder& b) {
       const Tensor x = b.input({b.symbol(40), 56}, DType::BF16);
       return transpose(x, 0, 1) + b.input({56, 1}, DType::BF16);
     }},
    {"aligned_product",
     [](GraphBuilder& b) {
       const Tensor x = b.input({72, 96});
       return linear(x, b.input({80, 96}));
     }},
    {"two_products_within_a_fold",
     [](GraphBuilder& b) {
       const Tensor keys = b.input({48, 32});
       const Tensor first = relu(linear(b.input({20, 32}), keys));
       return sum(first * linear(b.input({20, 32}), keys), 1);
     }},
    {"product_within_a_fold",
     [](GraphBuilder& b) {
       const Tensor x = b.input({20, 64});
       return logsumexp(linear(x, b.input({90, 64})) * 0.1, 1);
     }},
};

/// The name of a program, a kind of device, and a seed.
using StagedProgram = testing::TestWithParam<std::tuple<std::string, std::string, uint64_t>>;

std::vector<std::string> staged_program_names() {
  std::vector<std::string> names;
  for (const auto& [name, build] : staged_programs) names.push_back(name);
  return names;
}

INSTANTIATE_TEST_SUITE_P(InSharedMemory, StagedProgram,
                         testing::Combine(testing::ValuesIn(staged_program_names()),
                                          testing::Values("cpu", "host_cuda", "gpu"),
                                          testing::ValuesIn(test_seeds(1))),
                         [](const auto& info) {
                           return fmt::format("{}_{}_{}", std::get<0>(info.param),
                                              std::get<1>(info.param), std::get<2>(info.param));
                         });

TEST_P(StagedProgram, AgreesWithTheInterpreter) {
  const auto& [name, kind, seed] = GetParam();
  if (devices_of_kind(kind).empty()) GTEST_SKIP() << why_missing(kind);
  for (const Device& device : devices_of_kind(kind)) {
    GraphBuilder builder(device);
    builder.output(staged_programs.at(name)(builder));
    // An even seed leaves the product fused, as the cost model has it.
    RandomSchedules schedules(builder.result.graph, device.backend()->target(), 2 * seed, {},
                              Staged::Anyhow);
    SCOPED_TRACE(schedules.str());
    ASSERT_THAT(schedules.str(), testing::ContainsRegex("x[0-9]+:[maq]"));
    EXPECT_TRUE(schedules.parse_back());
    const Runner runner = schedules.runner(device, true);
    for (uint64_t draw = 0; draw < 3; draw++) ASSERT_TRUE(agrees(builder.result, runner, draw));
  }
}

/// The type of the operands, a kind of device, and a seed.
using OnInstructions = testing::TestWithParam<std::tuple<DType, std::string, uint64_t>>;

INSTANTIATE_TEST_SUITE_P(Products, OnInstructions,
                         testing::Combine(testing::Values(DType::I8, DType::F64),
                                          testing::Values("host_cuda", "gpu"),
                                          testing::ValuesIn(test_seeds(4))),
                         [](const auto& info) {
                           return fmt::format("{}_{}_{}", name_of(std::get<0>(info.param)),
                                              std::get<1>(info.param), std::get<2>(info.param));
                         });

TEST_P(OnInstructions, AgreeWithTheInterpreterInEveryLayoutAndAtRaggedEdges) {
  const auto& [type, kind, seed] = GetParam();
  if (devices_of_kind(kind).empty()) GTEST_SKIP() << why_missing(kind);
  for (const Device& device : devices_of_kind(kind)) {
    const Target& target = device.backend()->target();
    if (!target.instruction_for(type)) continue;
    GraphBuilder builder(device);
    const int64_t longest = type == DType::I8 ? 160 : 24;
    const Dim depth = seed % 3 == 0 ? longest : builder.symbol(longest - 3);
    const auto operand = [&, type = type](const Dim& rows, bool transposed) {
      const Tensor x = transposed ? transpose(builder.input({depth, rows}, type), 0, 1)
                                  : builder.input({rows, depth}, type);
      return type == DType::I8 ? to(x, DType::I32) : x;
    };
    const Tensor left = operand(36, seed % 2 == 1);
    builder.output(linear(left, operand(20, seed / 2 % 2 == 1)) + 1);
    const std::string_view rule = type == DType::I8 ? "matrix-8" : "matrix";
    RandomSchedules schedules(builder.result.graph, target, seed, rule);
    SCOPED_TRACE(schedules.str());
    ASSERT_TRUE(schedules.uses(rule));
    EXPECT_TRUE(schedules.parse_back());
    const Runner runner = schedules.runner(device, true);
    for (uint64_t draw = 0; draw < 2; draw++) ASSERT_TRUE(agrees(builder.result, runner, draw));
    if (kind != "host_cuda") continue;
    CudaHardware ampere = h200();
    ampere.capability = 80;
    for (const CudaHardware& hardware : {h200(), ampere})
      expect_nvrtc_builds(
          RandomSchedules(builder.result.graph, describe_cuda(hardware), seed, rule).sources(),
          hardware);
  }
}

/// Without a fence, a slot is refilled now and then while the last fragments are being read from
/// it.
TEST(StagingOnAGpu, ALargeProductOfBytesGivesTheSameBitsEveryTime) {
  if (devices_of_kind("gpu").empty()) GTEST_SKIP() << why_missing("gpu");
  GraphBuilder b(devices_of_kind("gpu")[0]);
  const Tensor x = to(b.input({4096, 4096}, DType::I8), DType::I32);
  b.output(linear(x, to(b.input({4096, 4096}, DType::I8), DType::I32)));
  const Program program = compile(b.result.graph, {.device = devices_of_kind("gpu")[0]});
  const Buffers inputs = b.result.inputs(0);
  const auto run = [&] { return program.run(inputs).begin()->second.values<int32_t>(); };
  const std::vector<int32_t> first = run();
  for (int again = 0; again < 10; again++) ASSERT_TRUE(run() == first);
}

TEST(StagingAnyhow, EveryLegalScheduleOfAttentionWithABiasIsValid) {
  Graph graph;
  const auto input = [&](const char* name) { return graph.input(name, {4, 512, 64}, DType::F16); };
  const Tensor scores = matmul(input("q"), transpose(input("k"), 1, 2));
  const Tensor bias = graph.input("b", {512, 512}, DType::F16);
  graph.output("y", matmul(softmax(scores + bias, 2), input("v")));
  const Target target = describe_cuda(h200());
  for (uint64_t seed = 0; seed < 12; seed++)
    EXPECT_NO_THROW(RandomSchedules(graph, target, seed, "matrix", Staged::Anyhow)) << seed;
}

TEST(StagingAnyhow, AnEmptyFoldLoadsNothing) {
  for (const int most : {1, 5}) {
    GraphBuilder b(host_cuda());
    const Dim depth = b.symbol(most, 0);
    const Tensor x = b.input({24, depth});
    b.output(linear(x, b.input({24, depth})));
    CompileOptions options{.device = host_cuda()};
    options.steering.pins[compile(b.result.graph, options).report().kernels.at(0).name] =
        "f0 k2:r8";
    const Program program = compile(b.result.graph, options);
    // Draw 2 has the least sizes.
    EXPECT_TRUE(agrees(b.result, program, 2));
  }
}

TEST(StagingFirst, ALargeProductOfFloatsStartsStaged) {
  Graph graph;
  graph.output("y", linear(graph.input("x", {2048, 1024}), graph.input("w", {3072, 1024})));
  Target target = describe_cuda(h200());
  target.rules_off = {"split-f32"};
  Space space(target);
  const Plan plan = make_plan(graph, [&](const Kernel& kernel) { return space.cost(kernel); });
  EXPECT_THAT(space.print(plan.steps[0], space.first(plan.steps[0])),
              testing::HasSubstr("x0:m2 x1:m2"));
}

}  // namespace
}  // namespace snell
