// Kernels with several results, results that overwrite an operand, and scatters without an order.
#include "graph_builder.hpp"
#include "host_cuda.hpp"
#include "random_schedules.hpp"
#include "runtime_support.hpp"

namespace snell {
namespace {

std::vector<Step> steps_on_h200(const Graph& graph, std::optional<size_t> memory_limit = {}) {
  const Target target = describe_cuda(h200());
  Space space(target);
  const CostModel cost = [&](const Kernel& kernel) { return space.cost(kernel); };
  return make_plan(graph, cost, memory_limit).steps;
}

/// For each kernel of the plan for an H200: how many results it has.
std::vector<size_t> results_by_kernel(const Graph& graph) {
  std::vector<size_t> counts;
  for (const Step& step : steps_on_h200(graph)) {
    for (const auto& kernel : step.kernels) counts.push_back(kernel->root->operands.size());
  }
  return counts;
}

TEST(Joining, AttentionLeavesItsStatisticsOnTheWay) {
  Graph graph;
  const auto input = [&](const char* name) {
    return graph.input(name, {32, 2048, 64}, DType::BF16);
  };
  const Tensor scores = to(matmul(input("q"), transpose(input("k"), 1, 2)), DType::F32);
  const Tensor greatest = amax(scores, -1, true), terms = exp(scores - greatest);
  const Tensor total = sum(terms, -1, true);
  graph.output("y", matmul(to(terms / total, DType::BF16), input("v")));
  graph.output("log_sum_exp", greatest + log(total));
  EXPECT_EQ(results_by_kernel(graph).size(), 1U);
}

TEST(Joining, ANormLeavesItsStatisticsOnTheWay) {
  Graph graph;
  const Tensor x = graph.input("x", {8192, 768});
  const Tensor centre = mean(x, -1, true);
  const Tensor scale = rsqrt(mean((x - centre) * (x - centre), -1, true));
  graph.output("centre", centre);
  graph.output("scale", scale);
  graph.output("y", to((x - centre) * scale, DType::BF16));
  EXPECT_EQ(results_by_kernel(graph), std::vector<size_t>{3});
}

TEST(Joining, ProductsShareAStepOnlyIfTheyHaveFewRows) {
  for (const auto& [rows, steps] : {std::pair(1, 1U), std::pair(2048, 2U)}) {
    Graph graph;
    for (const std::string name : {"a", "b"}) {
      graph.output(name, linear(graph.input("x" + name, {rows, 1024}, DType::BF16),
                                graph.input("w" + name, {1024, 1024}, DType::BF16)));
    }
    EXPECT_EQ(steps_on_h200(graph).size(), steps) << rows;
  }
}

TEST(Joining, UpdatesShareALaunchUnderAMemoryLimit) {
  Graph graph;
  for (const char* name : {"a", "b", "c"}) {
    const Tensor count = graph.state(name, Buffer(DType::I64, {}));
    graph.update(count, count + 1);
  }
  EXPECT_EQ(steps_on_h200(graph, 0).size(), 1U);
}

TEST(Joining, StatesThatReadEachOtherAreUpdatedInOnePass) {
  GraphBuilder b("cpu");
  const Tensor place = b.state({40, 9}, DType::F32), speed = b.state({40, 9}, DType::F32);
  const Tensor faster = speed + b.input({40, 9}) * place;
  b.result.graph.update(speed, faster);
  b.result.graph.update(place, place + faster);
  EXPECT_EQ(results_by_kernel(b.result.graph), std::vector<size_t>{2});
  EXPECT_TRUE(agrees(b.result, compile(b.result.graph, {.device = "cpu"}), 1));
}

TEST(Joining, ASearchChecksEveryResult) {
  Graph graph;
  const Tensor x = graph.input("x", {96, 256});
  graph.output("inexact", exp(x));
  graph.output("exact", x * 2);
  const Report report = compile(graph, runtime_support::search_for(1)).report();
  ASSERT_EQ(results_by_kernel(graph), std::vector<size_t>{2});
  EXPECT_EQ(report.search.dropped, 0);
  EXPECT_THAT(report.kernels[0].terms, testing::HasSubstr("p0[i0] = p1[i0] * 2"));
  EXPECT_GT(report.kernels[0].deviation, 0);
}

TEST(Joining, ManySmallJobsDoNotShareALaunchWithLargeOnes) {
  const auto copying = [](int64_t length) {
    const Expr axis = make_axis(0, length);
    const Term x = load(1, DType::F32, {axis});
    return Nest(Form{{{DType::F32, {length}}, {DType::F32, {length}}},
                     {group({store(0, {axis}, x, number(DType::Bool, 1))})}},
                0);
  };
  const Nest few = copying(1 << 10), many = copying(1 << 24);
  const auto shares = [](const Nest& narrow, const Nest& wide) {
    const Target target = describe_cuda(h200());
    return can_share_launch({part_with(narrow, {.lanes = 32}, target),
                             part_with(wide, {.warps = 8, .lanes = 32}, target)},
                            target);
  };
  EXPECT_TRUE(shares(few, many));
  EXPECT_FALSE(shares(many, few));
}

TEST(Joining, SwappedStatesKeepTheirOldValues) {
  GraphBuilder b("cpu");
  const Tensor left = b.state({40}, DType::F32), right = b.state({40}, DType::F32);
  const Tensor x = b.input({40});
  b.result.graph.update(left, right + x);
  b.result.graph.update(right, left * x + flip(right, 0));
  EXPECT_TRUE(agrees(b.result, compile(b.result.graph, {.device = "cpu"}), 1));
}

TEST(Placing, ALargeResultOverwritesItsDeadOperand) {
  GraphBuilder b("cpu");
  // A scan is always stored, and so is a value that is compared with its own maximum.
  const Tensor x = reshape(cumsum(b.input({4, 1 << 16}), 0), {64, 1 << 12}) * 2;
  b.output(sum(where(x == amax(x, 0), x, 0), 1));
  const Program program = compile(b.result.graph, {.device = "cpu"});
  EXPECT_LT(program.report().scratch_bytes, 3U << 19);
  const Buffers inputs = {{"t0", runtime_support::waves({4, 1 << 16})}};
  EXPECT_TRUE(matches(program.run(inputs).at("t1"), interpret(b.result.graph, inputs).at("t1"),
                      std::vector(64, 0.01)));
}

class Ranking : public testing::TestWithParam<std::tuple<std::string, uint64_t>> {};
INSTANTIATE_TEST_SUITE_P(On, Ranking,
                         testing::Combine(testing::Values("host_cuda", "gpu"),
                                          testing::ValuesIn(test_seeds(2))),
                         [](const auto& info) {
                           return fmt::format("{}_{}", std::get<0>(info.param),
                                              std::get<1>(info.param));
                         });

TEST_P(Ranking, AddsEveryDuplicate) {
  const auto& [kind, seed] = GetParam();
  const std::vector<Device> devices = devices_of_kind(kind);
  if (devices.empty()) GTEST_SKIP() << why_missing(kind);
  for (const Device& device : devices) {
    GraphBuilder b(device);
    const Dim count = b.symbol(70, 0);
    const Tensor table = b.input({9, 12});
    b.output(seed % 2 == 0 ? index_add(table, 0, b.indices({count}, 9), b.input({count, 12}))
                           : scatter_add(table, 1, b.indices({9, count}, 12), b.input({9, count})));
    RandomSchedules schedules(b.result.graph, device.backend()->target(), seed, "rank");
    SCOPED_TRACE(schedules.str());
    ASSERT_TRUE(schedules.uses("rank"));
    const Runner runner = schedules.runner(device, true);
    for (uint64_t draw = 1; draw <= 3; draw++) ASSERT_TRUE(agrees(b.result, runner, draw));
  }
}

}  // namespace
}  // namespace snell
