// Convolutions mean what their definition says, and compile to the same.
#include "snell/convolution.hpp"

#include <sys/mman.h>
#include <unistd.h>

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

TEST(Convolution, DoesWithoutItsPaddedCopyUnderAMemoryLimit) {
  Graph graph;
  const Tensor image = graph.input("x", {2, 4, 28, 28});
  graph.output("y",
               conv2d(image, graph.input("w", {4, 1, 5, 5}), {}, {.padding = {2}, .groups = 4}));
  const auto pads = [](const Program& x) {
    return std::ranges::count(x.report().kernels[0].rules, "pad");
  };
  EXPECT_EQ(pads(compile(graph, {.device = "cpu"})), 1);
  const Program lean = compile(graph, {.device = "cpu", .memory_limit = 1000});
  EXPECT_EQ(pads(lean), 0);
  EXPECT_TRUE(agrees(graph, lean, {{"x", waves({2, 4, 28, 28})}, {"w", waves({4, 1, 5, 5})}}));
}

TEST(Convolution, StoresAReflectedBorderOnACpu) {
  Graph graph;
  const Tensor image = pad(graph.input("x", {1, 8, 60, 60}), {2, 2, 2, 2}, PadMode::Reflect);
  graph.output("y", conv2d(image, graph.input("w", {8, 1, 5, 5}), {}, {.groups = 8}));
  const Program program = compile(graph, {.device = "cpu"});
  EXPECT_THAT(program.report().kernels.back().terms, testing::Not(testing::HasSubstr("min(")));
  EXPECT_TRUE(agrees(graph, program, {{"x", waves({1, 8, 60, 60})}, {"w", waves({8, 1, 5, 5})}}));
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

/// A copy that ends where a page that cannot be read begins.
Buffer before_a_gap(const Buffer& data) {
  const auto page = static_cast<size_t>(getpagesize());
  const size_t bytes = (data.bytes() / page + 2) * page;
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const std::shared_ptr<void> owner(pages, [bytes](void* start) { munmap(start, bytes); });
  char* gap = static_cast<char*>(pages) + bytes - page;
  EXPECT_EQ(mprotect(gap, page, PROT_NONE), 0);
  const Buffer copy = Buffer::wrap(data.dtype(), data.shape(), gap - data.bytes(), owner);
  copy.write(data.data(), data.bytes());
  return copy;
}

TEST(Convolution, ShuffledLoadsOfACpuStayInsideTheirTensor) {
  for (const char* kind : {"cpu", "avx2", "neon"}) {
    for (const Device& device : devices_of_kind(kind)) {
      Graph graph;
      const Tensor x = graph.input("x", {1, 2, 8, 43});
      for (const int64_t stride : {1, 2}) {
        graph.output(std::to_string(stride),
                     conv2d(x, graph.constant(waves({2, 1, 3, 3})), {},
                            {.stride = {stride}, .padding = {1}, .groups = 2}));
      }
      const Program program =
          compile(graph, {.device = device, .steering = {.rules_off = {"pad"}}});
      EXPECT_THAT(program.report().str(true), testing::HasSubstr("load_stepped<2>")) << kind;
      const Buffers inputs = {{"x", before_a_gap(waves({1, 2, 8, 43}, 1))}};
      const Buffers results = program.run(inputs);
      for (const auto& [name, expected] : interpret(graph, inputs))
        EXPECT_LT(error_of(results.at(name), expected), 1e-5) << kind << name;
    }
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
