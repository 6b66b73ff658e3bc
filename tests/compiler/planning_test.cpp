// What the planner stores, and that its work stays in proportion to the graph.
#include <numeric>
#include <utility>

#include "devices.hpp"
#include "host_cuda.hpp"
#include "runtime_support.hpp"
#include "search/space.hpp"

namespace snell {
namespace {

using namespace runtime_support;

class Planning : public testing::TestWithParam<Device> {
 protected:
  Program compiled() const { return compile(graph_, {.device = GetParam()}); }
  Graph graph_;
};

TEST_P(Planning, NaiveAttentionNeverStoresItsScores) {
  for (const auto& [length, size, causal] : {std::tuple(4096, 128, true), {40960, 64, false}}) {
    graph_ = Graph();
    const auto input = [&, length = length, size = size](const char* name) {
      return graph_.input(name, {2, length, size}, DType::BF16);
    };
    Tensor scores = matmul(input("q"), transpose(input("k"), 1, 2)) / 8;
    const Tensor place = arange(graph_, length);
    if (causal) scores = masked_fill(scores, place > unsqueeze(place, 1), -INFINITY);
    graph_.output("y", matmul(softmax(scores, -1), input("v")));
    const Report report = compiled().report();
    EXPECT_EQ(report.kernels.size(), 1U) << report.str();
    // A CPU may pack the three inputs, as f32.
    const size_t packed = GetParam().name() == "cpu" ? 3 * 2 * size * 4 : 0;
    EXPECT_LT(report.scratch_bytes, (64 + packed) * length) << report.str();
  }
}

TEST(Oversized, IsStoredIfInliningWouldSpoilTheKernelThatReadsIt) {
  Graph graph;
  const auto input = [&](const char* name, int64_t rows, int64_t columns) {
    return graph.input(name, {rows, columns}, DType::BF16);
  };
  const Tensor wide = relu(linear(input("points", 100000, 3), input("first", 1024, 3)));
  graph.output("y", amax(linear(wide, input("second", 1024, 1024)), 0));
  const Target target = describe_cuda(h200());
  Space space(target);
  EXPECT_EQ(make_plan(graph, [&](const Kernel& x) { return space.cost(x); }).steps.size(), 2U);
}

TEST(Rehearsal, FindsEveryCostThatFusionAsksForAndSeveralAtATime) {
  Graph graph;
  Tensor x = graph.input("x", {32, 40});
  for (int64_t width = 48; width <= 72; width += 8)
    x = softmax(linear(x, graph.input(std::to_string(width), {width, x.size(1)})), 1);
  graph.output("y", x);
  Space space(host_cuda().backend()->target());
  std::map<Hash, Kernel> wanted;
  const CostModel known_cost = [&](const Kernel& kernel) {
    if (!space.knows_cost(kernel)) wanted.emplace(kernel.hash, kernel);
    return space.knows_cost(kernel) ? space.cost(kernel) : NAN;
  };
  size_t rounds = 0, kernels = 0;
  Regions regions = lower(GraphAccess::data(graph));
  rehearse_fusion(regions, known_cost, [&] {
    rounds++;
    kernels += wanted.size();
    for (const auto& [hash, kernel] : wanted) space.cost(kernel);
    if (std::exchange(wanted, {}).empty() && rounds % 2 == 1) return Rehearsal::None;
    return rounds % 2 == 1 ? Rehearsal::Guessing : Rehearsal::Sure;
  });
  EXPECT_GT(kernels, 2 * rounds);
  fuse(regions, known_cost);
  EXPECT_TRUE(wanted.empty());
}

TEST_P(Planning, AValueNeverExceedsItsOwnMaximum) {
  const Tensor x = graph_.input("x", {40, 24});
  graph_.output("y", softmax(linear(x * 1e9, graph_.input("w", {300, 24})), -1));
  const Buffers inputs = {{"x", waves({40, 24})}, {"w", waves({300, 24}, 1)}};
  const std::vector<double> shares = compiled().run(inputs).at("y").to_doubles();
  EXPECT_NEAR(std::accumulate(shares.begin(), shares.end(), 0.0), 40, 1e-3);
}

TEST_P(Planning, AProductIsRankedOnlyAgainstTheSameBits) {
  const Tensor x = graph_.input("x", {1, 16});
  graph_.output("y", topk(linear(x, graph_.input("w", {6, 16})), 3).indices);
  const Program program = compiled();
  for (int phase = 0; phase < 20; phase++)
    ASSERT_TRUE(agrees(graph_, program, {{"x", waves({1, 16}, phase)}, {"w", waves({6, 16}, 1)}}));
}

TEST_P(Planning, SortedHalvesAreInOrderOnceTheyAreWidened) {
  const Tensor x = to(graph_.input("x", {100}) * 0.01 + 1, DType::BF16);
  graph_.output("y", to(sort(x, 0).values, DType::F32));
  EXPECT_TRUE(std::ranges::is_sorted(compiled().run({{"x", waves({100})}}).at("y").to_doubles()));
}

TEST_P(Planning, TheLargestEightBitFloatIsFinite) {
  const Tensor largest = to(graph_.input("x", {3}) * 0 + 448, DType::E4M3);
  graph_.output("y", to(isfinite(largest) & ~isinf(largest) & (largest < 500), DType::F32));
  EXPECT_EQ(compiled().run({{"x", waves({3})}}).at("y").to_doubles(), std::vector(3, 1.0));
}

TEST_P(Planning, AnEightBitFloatIsRoundedThoughItIsNotStored) {
  const Tensor small = to(graph_.input("x", {40}) * 3, DType::E4M3);
  graph_.output("bits", bitcast(small, DType::U8) + 1);
  graph_.output("same", to(small, DType::F32) * 64 == round(to(small, DType::F32) * 64));
  EXPECT_TRUE(agrees(graph_, compiled(), {{"x", waves({40})}}));
}

/// The kernels' forms for a GPU, whether or not there is one.
std::string plan_for_gpu(const Graph& graph) {
  const Target target = describe_cuda(h200());
  Space space(target);
  const Plan plan = make_plan(graph, [&](const Kernel& kernel) { return space.cost(kernel); });
  std::string text;
  for (const Step& step : plan.steps) {
    for (size_t k = 0; k < step.kernels.size(); k++) {
      const Form& form = space.form(*step.kernels[k], space.first(step)[k]);
      text += fmt::format("{} by {}\n",
                          join(form.stages, "", [](const Term& t) { return to_string(t); }),
                          join(form.rules, " "));
      for (const Param& param : form.params)
        text += fmt::format("{}{}\n", name_of(param.type), to_string(param.shape));
    }
  }
  return text;
}

TEST(Permission, AnF32OperandIsNotRoundedBesideHalves) {
  Graph graph;
  const Tensor scores =
      linear(graph.input("q", {4096, 64}, DType::F16), graph.input("k", {2048, 64}, DType::F16));
  const Tensor v = graph.input("v", {2048, 32});
  graph.output("y", sum(unsqueeze(exp(to(scores, DType::F32)), 2) * v * 2, 1));
  EXPECT_THAT(plan_for_gpu(graph), testing::Not(testing::HasSubstr("f16[32, 2048]")));
}

TEST(Permission, AScaleStaysWithItsF16Operand) {
  Graph graph;
  const Tensor w =
      graph.input("w", {4096, 8192}, DType::F16) * graph.input("s", {4096, 1}, DType::F16);
  graph.output("y", matmul(graph.input("x", {64, 4096}, DType::F16), w));
  const std::string plan = plan_for_gpu(graph);
  EXPECT_THAT(plan, testing::HasSubstr("matrix"));
  EXPECT_EQ(plan.find("f16[64, 4096]"), plan.rfind("f16[64, 4096]")) << plan;
}

TEST_P(Planning, AChainOfGathersIsCutUp) {
  Tensor next = graph_.input("next", {5}, DType::I64);
  for (int round = 0; round < 14; round++) next = gather(next, 0, next);
  graph_.output("y", next);
  EXPECT_TRUE(
      agrees(graph_, compiled(), {{"next", Buffer(std::vector<int64_t>{1, 2, 0, 4, 3}, {5})}}));
}

TEST_P(Planning, AChainOfReshapedTransposesKeepsItsIndicesSmall) {
  Tensor x = graph_.input("x", {6, 35});
  for (int round = 0; round < 24; round++)
    x = reshape(transpose(x, 0, 1), round % 2 == 0 ? Shape{10, 21} : Shape{6, 35});
  graph_.output("y", x);
  EXPECT_TRUE(agrees(graph_, compiled(), {{"x", waves({6, 35})}}));
}

TEST_P(Planning, ManyPiecesAreJoinedInOrder) {
  const Tensor x = graph_.input("x", {3});
  std::vector<Tensor> pieces;
  for (int piece = 0; piece < 11; piece++) pieces.push_back(narrow(x, 0, 0, piece % 4) + piece);
  graph_.output("y", cat(pieces));
  EXPECT_EQ(
      compiled().run({{"x", Buffer(std::vector<float>{0, 100, 200}, {3})}}).at("y").values<float>(),
      (std::vector<float>{1, 2, 102, 3, 103, 203, 5, 6, 106, 7, 107, 207, 9, 10, 110}));
}

TEST_P(Planning, TimedRunsEachGetTheirOwnInput) {
  const Buffer total(DType::F32, {}, GetParam());
  const Tensor before = graph_.state("total", total);
  graph_.update(before, before + graph_.input("x", {}));
  std::vector<Buffers> runs;
  for (const float x : {1.0F, 10.0F, 100.0F}) runs.push_back({{"x", Buffer(std::vector{x}, {})}});
  EXPECT_GT(compiled().time(runs), 0);
  EXPECT_EQ(total.values<float>()[0], 111);
}

INSTANTIATE_TEST_SUITE_P(On, Planning, testing::ValuesIn(test_devices()), device_label);
}  // namespace
}  // namespace snell
