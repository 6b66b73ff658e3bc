// Convolutions mean what their definition says, and compile to the same.
#include "snell/convolution.hpp"

#include "random_schedules.hpp"
#include "runtime_support.hpp"

namespace snell {
namespace {

using namespace runtime_support;

std::vector<double> convolved(const std::vector<float>& x, const std::vector<float>& taps,
                              const ConvolutionOptions& options) {
  Graph graph;
  const Tensor signal = graph.constant(Buffer(x, {1, std::ssize(x)}));
  graph.output("y",
               conv1d(signal, graph.constant(Buffer(taps, {1, 1, std::ssize(taps)})), {}, options));
  return interpret(graph, {}).at("y").to_doubles();
}

TEST(Convolution, StridesPadsDilatesAndTransposes) {
  using testing::ElementsAre;
  EXPECT_THAT(convolved({1, 2, 3, 4}, {1, 10}, {}), ElementsAre(21, 32, 43));
  EXPECT_THAT(convolved({1, 2, 3, 4}, {1, 10}, {{2}, {1}}), ElementsAre(10, 32, 4));
  EXPECT_THAT(convolved({1, 2, 3, 4}, {1, 10}, {.dilation = {2}}), ElementsAre(31, 42));
  EXPECT_THAT(convolved({1, 2}, {1, 10}, {{3}, {0}, {1}, true, {1}}),
              ElementsAre(1, 10, 0, 2, 20, 0));
  EXPECT_THAT(convolved({1, 2, 3}, {1, 10}, {{1}, {1}, {1}, true}), ElementsAre(12, 23));
}

TEST(Convolution, AGroupSeesOnlyItsOwnChannels) {
  Graph graph;
  const Tensor x = graph.input("x", {2, 16, graph.symbol("height", 3), 6});
  const Tensor w = graph.constant(waves({6, 8, 3, 2}, 1));
  const Tensor bias = graph.constant(waves({6}, 2));
  const auto half = [&](int i) {
    return conv2d(narrow(x, 1, 8 * i, 8), narrow(w, 0, 3 * i, 3), narrow(bias, 0, 3 * i, 3),
                  {{2, 1}, {1, 0}});
  };
  graph.output("grouped", conv2d(x, w, bias, {.stride = {2, 1}, .padding = {1, 0}, .groups = 2}));
  graph.output("apart", cat({half(0), half(1)}, 1));
  const Buffers inputs = {{"x", waves({2, 16, 7, 6})}};
  const Buffer expected = interpret(graph, inputs).at("apart");
  EXPECT_EQ(expected.shape(), (std::vector<int64_t>{2, 6, 4, 5}));
  EXPECT_THAT(compile(graph).run(inputs).at("grouped").to_doubles(),
              testing::Pointwise(testing::DoubleNear(1e-4), expected.to_doubles()));
}

TEST(Convolution, WindowsReadACopyWithABorderOnACpu) {
  const Device cpu("cpu");
  const std::vector<std::function<Tensor(const Tensor&)>> programs = {
      [](const Tensor& x) {
        return conv2d(x, x.graph().constant(waves({6, 1, 5, 5})), {},
                      {.padding = {2}, .groups = 6});
      },
      [](const Tensor& x) {
        return conv2d(relu(x), x.graph().constant(waves({17, 6, 3, 4})), {},
                      {{1, 2}, {1, 2}, {2, 1}});
      },
      [](const Tensor& x) {
        return convolution(x, x.graph().constant(waves({6, 4, 4, 3})), {}, {{2}, {1}, {1}, true});
      },
      [](const Tensor& x) {
        return max_pool(x, {4, 4}, {.stride = {2}, .padding = {1}});
      }};
  for (size_t seed = 0; seed < programs.size(); seed++) {
    Graph graph;
    graph.output("y", programs[seed](graph.input("x", {graph.symbol("batch"), 6, 9, 21})));
    const Buffers inputs = {{"x", waves({2, 6, 9, 21}, 1)}};
    RandomSchedules schedules(graph, cpu.backend()->target(), seed, "pad");
    SCOPED_TRACE(schedules.str());
    EXPECT_TRUE(schedules.uses("pad"));
    EXPECT_THAT(schedules.runner(cpu, false)(inputs).at("y").to_doubles(),
                testing::Pointwise(testing::DoubleNear(1e-4),
                                   interpret(graph, inputs).at("y").to_doubles()));
  }
}

TEST(Convolution, NamesItsMistakes) {
  Graph graph;
  const Tensor x = graph.input("x", {1, 4, 5, 5});
  const auto weight = [&](const Shape& shape) { return zeros(graph, shape); };
  EXPECT_THAT([&] { conv2d(x, weight({2, 3, 3, 3})); }, throws("conv2d", "channels differ"));
  EXPECT_THAT([&] { conv2d(x, weight({2, 4, 7, 3})); }, throws("window is larger"));
  EXPECT_THAT([&] { conv1d(x, weight({2, 4, 3, 3})); }, throws("conv1d", "rank"));
  EXPECT_THAT([&] { conv2d(x, weight({2, 4, 3, 3}), {}, {{0}}); }, throws("stride"));
  EXPECT_THAT([&] { conv2d(x, weight({2, 4, 3, 3}), weight({3})); }, throws("bias is f32[3]"));
}

}  // namespace
}  // namespace snell
