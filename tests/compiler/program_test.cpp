// Running a compiled program: its buffers, sizes, errors, threads and arena.
#include <future>
#include <random>
#include <span>

#include "backends/cuda/driver.hpp"
#include "devices.hpp"
#include "runtime/arena.hpp"
#include "runtime_support.hpp"

namespace snell {
namespace {

using namespace runtime_support;

/// Small buffers are copied, and large ones are used in place.
constexpr int64_t lengths[] = {5, 5000};

void wait_for(const Device& device) {
  if (!device.name().starts_with("cuda:")) return;
  void* context = nullptr;
  driver::call("cuDevicePrimaryCtxRetain", &context, std::stoi(device.name().substr(5)));
  driver::call("cuCtxPushCurrent_v2", context);
  driver::call("cuCtxSynchronize");
  driver::call("cuCtxPopCurrent_v2", &context);
}

class Running : public testing::TestWithParam<Device> {
 protected:
  /// No element of y is made from the element of x in the same place.
  Running() {
    const Tensor x = reversal_.input("x", {reversal_.symbol("n", 0)});
    reversal_.output("y", flip(x, 0) + 1);
  }

  Program compiled(const Graph& graph) const { return compile(graph, {.device = GetParam()}); }
  Buffer reversed(const Buffer& x) const { return interpret(reversal_, {{"x", x}}).at("y"); }

  Graph reversal_;
};

TEST_P(Running, WritesToTheCallersOutputs) {
  const Program program = compiled(reversal_);
  for (const int64_t n : lengths) {
    for (const Buffer& y : {waves({n}, 1), waves({n}, 1).to(GetParam())}) {
      EXPECT_EQ(program.run({{"x", waves({n})}}, {{"y", y}}).at("y").data(), y.data());
      EXPECT_TRUE(matches(y.to_host(), reversed(waves({n}))));
    }
  }
}

TEST_P(Running, AResultIsNotOverwrittenByTheNextRun) {
  const Program program = compiled(reversal_);
  for (const int64_t n : lengths) {
    const Buffer kept = program.run({{"x", waves({n})}}).at("y");
    program.run({{"x", waves({n}, 1)}});
    EXPECT_TRUE(matches(kept, reversed(waves({n}))));
  }
}

TEST_P(Running, RunsThatAreStartedTogetherKeepTheirOwnResults) {
  for (const int64_t n : lengths) {
    Graph graph;
    const Tensor count = graph.state("count", Buffer(DType::I32, {n}, GetParam()));
    graph.update(count, count + 1);
    graph.output("seen", count + 1);
    const Program program = compiled(graph);
    std::function<Buffers()> earlier = program.start();
    for (int32_t step = 1; step < 6; step++) {
      const std::function<Buffers()> later = program.start();
      EXPECT_EQ(earlier().at("seen").values<int32_t>(), std::vector(n, step));
      earlier = later;
    }
    EXPECT_EQ(earlier().at("seen").values<int32_t>(), std::vector(n, 6));
    EXPECT_EQ(program.run().at("seen").values<int32_t>(), std::vector(n, 7));
  }
}

TEST_P(Running, StartedRunsTakeTheirInputsAtOnceAndMayFeedEachOther) {
  Graph graph;
  const Dim n = graph.symbol("n");
  const Tensor total =
      graph.input("before", {}, DType::I32) + sum(graph.input("x", {n}, DType::I32));
  graph.output("after", to(total, DType::I32));
  graph.output("seen", to(total, DType::I32) * 2);
  const Program program = compiled(graph);
  const Buffer totals[] = {{DType::I32, {}, GetParam()}, {DType::I32, {}, GetParam()}};
  std::vector<std::function<Buffers()>> runs;
  for (const int64_t length : {3, 5000, 3, 7}) {
    std::vector<int32_t> ones(length, 1);
    runs.push_back(program.start({{"before", totals[runs.size() % 2]},
                                  {"x", Buffer::wrap(DType::I32, {length}, ones.data())}},
                                 {{"after", totals[1 - runs.size() % 2]}}));
    std::ranges::fill(ones, 0);
  }
  for (const auto& [run, seen] : {std::pair(3, 10026), {0, 6}, {2, 10012}})
    EXPECT_EQ(runs[run]().at("seen").values<int32_t>()[0], seen);
}

TEST_P(Running, AStartedRunReportsAnIndexOutOfRange) {
  Graph graph;
  const Tensor at = graph.state("at", Buffer(std::vector<int32_t>{2}, {1}).to(GetParam()));
  graph.output("found", index_select(graph.constant(waves({3})), 0, at));
  graph.update(at, at + 1);
  const Program program = compiled(graph);
  const auto inside = program.start(), outside = program.start();
  EXPECT_EQ(inside().size(), 1U);
  EXPECT_THAT(outside, throws("out of range"));
}

TEST_P(Running, AnUpdatedInputIsOverwritten) {
  Graph graph;
  const Tensor x = graph.input("x", {graph.symbol("n")});
  const Tensor at = graph.input("at", {1}, DType::I64);
  graph.output("old", flip(x, 0));
  graph.update(x, scatter_add(x, 0, at, 2));
  const Program program = compiled(graph);
  for (const int64_t n : lengths) {
    const Buffer index(std::vector<int64_t>{3}, {1});
    const Buffer expected = waves({n});
    const Buffer old = interpret(graph, {{"x", expected}, {"at", index}}).at("old");
    ASSERT_FALSE(matches(expected, waves({n})));
    for (const Buffer& given : {waves({n}), waves({n}).to(GetParam())}) {
      EXPECT_TRUE(matches(program.run({{"x", given}, {"at", index}}).at("old"), old));
      EXPECT_TRUE(matches(given.to_host(), expected));
    }
  }
}

TEST_P(Running, IsIssuedOnTheCallersMemory) {
  Graph graph;
  const Tensor x = graph.input("x", {graph.symbol("n", 1, 5000)});
  const Tensor at = graph.input("at", {2}, DType::I64);
  graph.output("b", gather(cumsum(x, 0), 0, at));
  graph.output("a", x + 1);
  const Program program = compiled(graph);
  ASSERT_TRUE(program.checks_indices());
  const Device& device = GetParam();
  for (const int64_t n : lengths) {
    const Buffers inputs = {{"x", waves({n}).to(device)},
                            {"at", Buffer(std::vector<int64_t>{0, 4}, {2}).to(device)}};
    const Buffer a(DType::F32, {n}, device);
    const Buffer b(DType::F32, {2}, device);
    const Buffer in_range(DType::U8, {}, device);
    const Buffer scratch(DType::U8, {static_cast<int64_t>(program.scratch_bytes({n}))}, device);
    const auto issue = [&] {
      program.issue({{n},
                     {inputs.at("x").data(), inputs.at("at").data()},
                     {a.data(), b.data()},
                     scratch.data(),
                     in_range.data()});
      wait_for(device);
      return in_range.values<uint8_t>()[0];
    };
    EXPECT_EQ(issue(), 1);
    EXPECT_TRUE(matches(a.to_host(), interpret(graph, inputs).at("a")));
    EXPECT_TRUE(matches(b.to_host(), interpret(graph, inputs).at("b")));
    inputs.at("at").write(std::vector<int64_t>{0, n}.data(), 16);
    EXPECT_EQ(issue(), 0);
  }
  EXPECT_THAT([&] { program.scratch_bytes({5001}); }, throws("'n' is 5001"));
  EXPECT_THAT([&] { program.issue({{5}}); }, throws("no address"));
}

TEST_P(Running, AnOutputMayBeItsInput) {
  const Program program = compiled(reversal_);
  for (const int64_t n : lengths) {
    const Buffer x = waves({n}).to(GetParam());
    program.run({{"x", x}}, {{"y", x}});
    EXPECT_TRUE(matches(x.to_host(), reversed(waves({n}))));
  }
}

TEST_P(Running, BuffersMayOverlapAndBeUnaligned) {
  const Program program = compiled(reversal_);
  for (const int64_t shift : {3, 5001}) {
    std::vector<float> memory = waves({10002}).values<float>();
    const Buffer x = Buffer::wrap(DType::F32, {5000}, &memory[1]);
    const Buffer y = Buffer::wrap(DType::F32, {5000}, &memory[1 + shift]);
    const Buffer expected = reversed(x);
    program.run({{"x", x}}, {{"y", y}});
    EXPECT_TRUE(matches(y, expected));
  }
}

TEST_P(Running, AnInputMayBeTheStateThatTheRunChanges) {
  const Buffer held = waves({5000}).to(GetParam());
  Graph graph;
  const Tensor x = graph.input("x", {5000});
  graph.update(graph.state("held", held), flip(x, 0) + 1);
  compiled(graph).run({{"x", held}});
  EXPECT_TRUE(matches(held.to_host(), reversed(waves({5000}))));
}

TEST_P(Running, InputsStayAsTheyWereAndMayBeOutputs) {
  Graph graph;
  const Tensor x = graph.input("x", {5000});
  const Tensor changed = scatter(x, 0, graph.input("at", {1}, DType::I32), 9);
  graph.output("same", x);
  graph.output("changed", changed);
  graph.output("changed too", changed);
  const Buffers inputs = {{"x", waves({5000})}, {"at", Buffer(std::vector{7}, {1})}};
  EXPECT_TRUE(agrees(graph, compiled(graph), inputs));
  EXPECT_TRUE(matches(inputs.at("x"), waves({5000})));
}

TEST_P(Running, AWrongBufferIsRefusedByName) {
  const Program program = compiled(reversal_);
  const Buffer x = waves({5});
  const auto running = [&](const Buffers& inputs, const Buffers& outputs = {}) {
    return [=] { program.run(inputs, outputs); };
  };
  EXPECT_THAT(running({}), throws("'x'"));
  EXPECT_THAT(running({{"x", x}, {"z", x}}), throws("no input 'z'"));
  EXPECT_THAT(running({{"x", waves({5, 2})}}), throws("'x'", "[n]", "[5, 2]"));
  EXPECT_THAT(running({{"x", Buffer(DType::I32, {5})}}), throws("'x'", "f32", "i32"));
  EXPECT_THAT(running({{"x", x}}, {{"y", waves({6})}}), throws("'y'", "[5]", "[6]"));
  EXPECT_THAT(running({{"x", x}}, {{"y", Buffer(DType::F16, {5})}}), throws("'y'", "f32", "f16"));
  EXPECT_THAT(running({{"x", x}}, {{"z", x}}), throws("no output 'z'"));
  EXPECT_TRUE(agrees(reversal_, program, {{"x", x}}));
}

TEST_P(Running, SizesChangeFromRunToRunWithNoCompiler) {
  Graph graph;
  const Tensor x = graph.input("x", {graph.symbol("rows", 0), graph.symbol("columns", 0)});
  graph.output("sums", sum(x, 1));
  graph.output("gram", matmul(exp(x), transpose(x, 0, 1)));
  const Program program = compiled(graph);
  const EmptyCache cache;
  const ScopedVariable no_compiler("SNELL_CXX", cache.folder / "absent");
  const std::vector<int64_t> shapes[] = {{3, 5}, {0, 5}, {3, 0}, {0, 0}, {1, 1}, {67, 131}, {3, 5}};
  for (const auto& shape : shapes)
    EXPECT_TRUE(agrees(graph, program, {{"x", waves(shape)}})) << testing::PrintToString(shape);
  EXPECT_FALSE(exists(cache.path));
}

TEST_P(Running, TensorsMayBeEmptyOrHaveNoAxes) {
  Graph graph;
  const Tensor none = graph.input("none", {0, 4});
  graph.output("none", none * 2);
  graph.output("one", sum(none) + graph.input("one", {}));
  EXPECT_TRUE(agrees(graph, compiled(graph), {{"none", waves({0, 4})}, {"one", waves({}, 1)}}));
  EXPECT_TRUE(compiled(Graph()).run().empty());
}

TEST_P(Running, AnIndexOutOfRangeIsReportedAndTheNextRunIsRight) {
  for (const bool writes : {false, true}) {
    Graph graph;
    const Tensor x = graph.input("x", {8});
    const Tensor at = graph.input("at", {2}, DType::I64);
    graph.output("y", writes ? scatter(x, 0, at, 9) : gather(x, 0, at));
    const Program program = compiled(graph);
    const auto inputs = [](int64_t index) {
      return Buffers{{"x", waves({8})}, {"at", Buffer(std::vector<int64_t>{1, index}, {2})}};
    };
    for (const int64_t index : {int64_t{8}, int64_t{-1}, int64_t{1} << 32, INT64_MIN}) {
      EXPECT_THAT([&] { program.run(inputs(index)); }, throws("index out of range")) << index;
      EXPECT_TRUE(agrees(graph, program, inputs(7)));
    }
  }
}

TEST_P(Running, OutOfMemoryGivesBothSizesAndTheProgramStaysUsable) {
  const auto says_both = testing::ThrowsMessage<OutOfMemory>(
      testing::ContainsRegex("[0-9]{14} bytes are needed and [0-9]+ are free"));
  for (const bool is_output : {false, true}) {
    Graph graph;
    const Dim n = graph.symbol("n");
    const Tensor x = graph.input("x", {n});
    const Tensor square = cumsum(unsqueeze(x, 1) * x, 1);
    graph.output("y", is_output ? square : select(square, 1, n - 1));
    const Program program = compiled(graph);
    EXPECT_TRUE(agrees(graph, program, {{"x", waves({9})}}));
    EXPECT_THAT([&] { program.run({{"x", Buffer(DType::F32, {1 << 22})}}); }, says_both);
    EXPECT_TRUE(agrees(graph, program, {{"x", waves({9})}}));
  }
}

TEST_P(Running, ThreadsMayShareAProgramAndItsState) {
  constexpr int threads = 4;
  const int runs = GetParam().name() == "cpu" ? 200 : 5;
  const Buffer count(DType::I32, {1}, GetParam());
  const Tensor counter = reversal_.state("count", count);
  const Program stateless = compiled(reversal_);
  reversal_.update(counter, counter + 1);
  const Program counting = compiled(reversal_);
  std::vector<std::future<int>> mistakes;
  for (int thread = 0; thread < threads; thread++) {
    const Buffer x = waves({1 + 600 * thread}, thread);
    const std::vector<float> expected = stateless.run({{"x", x}}).at("y").values<float>();
    mistakes.push_back(std::async(std::launch::async, [&, x, expected] {
      int wrong = 0;
      for (int run = 0; run < runs; run++) {
        for (const Program& program : {stateless, counting})
          wrong += program.run({{"x", x}}).at("y").values<float>() != expected;
      }
      return wrong;
    }));
  }
  for (std::future<int>& wrong : mistakes) EXPECT_EQ(wrong.get(), 0);
  EXPECT_EQ(count.values<int>(), std::vector{threads * runs});
}

TEST_P(Running, AChainOfStepsNeedsRoomForOnlyAFew) {
  Graph graph;
  Tensor x = graph.input("x", {64, 64});
  for (int step = 0; step < 12; step++) x = cumsum(x * 0.1, 1);
  graph.output("y", x);
  const Program program = compiled(graph);
  EXPECT_GT(program.report().scratch_bytes, 0u);
  EXPECT_LT(program.report().scratch_bytes, 4 * sizeof(float[64][64]));
  EXPECT_TRUE(agrees(graph, program, {{"x", waves({64, 64})}}));
}

INSTANTIATE_TEST_SUITE_P(On, Running, testing::ValuesIn(test_devices()), device_label);

TEST(EmptyProgram, SaysHowToMakeOne) {
  EXPECT_THAT([] { Program().run(); }, throws("compile()"));
}

std::vector<Lease> random_leases(std::mt19937& random, size_t least_bytes, size_t most_bytes) {
  std::vector<Lease> leases(random() % 40);
  for (Lease& lease : leases) {
    lease.bytes = std::uniform_int_distribution(least_bytes, most_bytes)(random);
    lease.first = static_cast<int>(random() % 30);
    lease.last = lease.first + static_cast<int>(random() % 8);
  }
  return leases;
}

TEST(Arena, LeasesThatAreAliveTogetherNeverOverlap) {
  for (unsigned seed = 0; seed < 300; seed++) {
    std::mt19937 random(seed);
    const std::vector<Lease> asked = random_leases(random, 0, 3000);
    std::vector<Lease> placed = asked;
    const size_t total = place(placed);
    for (size_t i = 0; i < placed.size(); i++) {
      const Lease& a = placed[i];
      ASSERT_GE(a.bytes, asked[i].bytes) << seed;
      ASSERT_EQ(a.offset % 64, 0u) << seed;
      ASSERT_LE(a.offset + a.bytes, total) << seed;
      for (const Lease& b : std::span(placed).first(i)) {
        ASSERT_TRUE(a.last < b.first || b.last < a.first || a.offset + a.bytes <= b.offset ||
                    b.offset + b.bytes <= a.offset)
            << seed;
      }
    }
  }
}

TEST(Arena, LeasesOfOneSizeTakeWhatTheBusiestStepNeeds) {
  constexpr size_t bytes = 1024;
  for (unsigned seed = 0; seed < 300; seed++) {
    std::mt19937 random(seed);
    std::vector<Lease> leases = random_leases(random, bytes, bytes);
    std::vector<size_t> alive(40);
    for (const Lease& lease : leases) {
      for (int step = lease.first; step <= lease.last; step++) alive[step] += bytes;
    }
    ASSERT_EQ(place(leases), std::ranges::max(alive)) << seed;
  }
}

}  // namespace
}  // namespace snell
