// Optimisers as state, and checkpoints. tests/reference compares their steps with PyTorch's.
#include <unistd.h>

#include <cmath>

#include "expect_error.hpp"
#include "snell/formats.hpp"
#include "snell/snell.hpp"
#include "snell/training.hpp"

namespace snell {
namespace {

class Training : public ::testing::Test {
 protected:
  /// A regression with dropout, in bf16 with f32 master weights.
  static Program step_for(const TrainingState& state) {
    Graph graph;
    Trainer trainer(graph, state);
    const Tensor w = trainer.parameter("w", Buffer(std::vector(8, 0.5F), {2, 4}));
    const Tensor x = reshape(sin(arange(graph, 64, DType::F32)), {16, 4});
    const Tensor kept = dropout(x, 0.1, full(graph, {}, 7), trainer.step());
    const Tensor y = to(linear(to(kept, DType::BF16), to(w, DType::BF16)), DType::F32);
    const Tensor loss = mean(square(y - narrow(x, 1, 0, 2)));
    trainer.adamw(clip_grad_norm(grad(loss, trainer.parameters()), 1), 0.03);
    graph.output("loss", loss);
    return compile(graph, {.device = state.device()});
  }

  static std::vector<float> losses(const Program& step, int count) {
    std::vector<float> all;
    while (std::ssize(all) < count) all.push_back(step.run({}).at("loss").values<float>()[0]);
    return all;
  }

  void TearDown() override { std::filesystem::remove(file); }

  const std::filesystem::path file = std::filesystem::path(::testing::TempDir()) /
                                     (std::to_string(getpid()) + " état.safetensors");
};

TEST_F(Training, ResumesBitForBit) {
  const TrainingState state, resumed;
  const Program step = step_for(state), other = step_for(resumed);
  const std::vector<float> before = losses(step, 20);
  state.save(file);
  const std::vector<float> after = losses(step, 20);
  EXPECT_LT(after.back(), before.front() / 3);
  resumed.load(file);
  EXPECT_EQ(losses(other, 20), after);
  EXPECT_EQ(resumed.buffers().at("w").values<float>(), state.buffers().at("w").values<float>());
}

TEST(MemoryLimit, TradesLaunchesForMemoryAndKeepsTheBits) {
  Graph graph;
  const Tensor w = graph.input("w", {32, 32}), start = graph.input("x", {256, 32});
  Tensor x = start;
  for (int layer = 0; layer < 16; layer++) x = tanh(linear(x, w));
  graph.output("slope", grad(x, start, start));
  std::vector<double> values(size_t{256} * 32);
  for (size_t i = 0; i < values.size(); i++) values[i] = std::sin(i * i) / 4;
  Buffers inputs = {{"x", Buffer::from_doubles(DType::F32, {256, 32}, values)}};
  values.resize(size_t{32} * 32);
  inputs["w"] = Buffer::from_doubles(DType::F32, {32, 32}, values);

  const Program free = compile(graph, {.device = "cpu"});
  const size_t limit = free.report().scratch_bytes / 2;
  const Program limited = compile(graph, {.device = "cpu", .memory_limit = limit});
  EXPECT_LE(limited.report().scratch_bytes, limit);
  EXPECT_GT(limited.report().launches.size(), free.report().launches.size());
  EXPECT_EQ(limited.run(inputs).at("slope").values<float>(),
            free.run(inputs).at("slope").values<float>());
  EXPECT_THROW(compile(graph, {.device = "cpu", .memory_limit = 1000}), OutOfMemory);
}

class MemoryOnAGpu : public testing::Test {
 protected:
  void SetUp() override {
    try {
      device_ = Device("cuda:sm_90");
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
  }
  Tensor weight(const std::string& name, const Shape& shape, DType type) {
    return weights_[name] = graph_.input(name, shape, type);
  }
  double scratch_bytes(const Tensor& loss) {
    graph_.output("loss", loss);
    for (const auto& [name, slope] : grad(loss, weights_)) graph_.output("slope of " + name, slope);
    return static_cast<double>(compile(graph_, {.device = device_}).report().scratch_bytes);
  }

  Graph graph_;
  Tensors weights_;
  Device device_{"cpu"};
};

TEST_F(MemoryOnAGpu, TheGradientOfLogitsTakesTheirPlace) {
  weights_["w"] = graph_.state("w", Buffer(DType::BF16, {50304, 768}, device_));
  const Tensor logits = linear(weight("x", {8192, 768}, DType::BF16), weights_["w"]);
  const Tensor targets = graph_.input("targets", {8192}, DType::I64);
  EXPECT_LT(scratch_bytes(cross_entropy(to(logits, DType::F32), targets)), 1.2 * 8192 * 50304 * 2);
}

TEST_F(MemoryOnAGpu, ANormKeepsOnlyItsInputAndItsResult) {
  constexpr int layers = 12;
  Tensor x = weight("x", {8192, 768}, DType::F32);
  for (int layer = 0; layer < layers; layer++) {
    const std::string name = std::to_string(layer);
    const Tensor unit = layer_norm(x, {768}, weight(name + " gain", {768}, DType::F32),
                                   weight(name + " bias", {768}, DType::F32));
    x = x + linear(to(unit, DType::BF16), weight(name, {768, 768}, DType::BF16));
  }
  EXPECT_LT(scratch_bytes(sum(x * x)), (layers + 2) * 8192.0 * 768 * (4 + 2));
}

TEST_F(Training, LoadsACheckpointOfFormatOne) {
  const TrainingState state;
  step_for(state);
  state.load(SNELL_TEST_DATA "/format-1.safetensors");
  EXPECT_EQ(state.buffers().at("optimizer.step").values<int64_t>()[0], 20);
}

TEST_F(Training, PlainWeightsLeaveTheOptimiserAlone) {
  const TrainingState state;
  const std::vector<float> values(8, 3);
  write_safetensors(file, {{"w", {DType::F32, {2, 4}, std::as_bytes(std::span(values))}}});
  expect_error([&] { state.load(file); }, {"build the graphs first"});
  losses(step_for(state), 2);
  state.load(file);
  EXPECT_EQ(state.buffers().at("w").values<float>(), values);
  EXPECT_EQ(state.buffers().at("optimizer.w.step").values<int64_t>()[0], 2);
}

TEST_F(Training, EachParameterCountsItsOwnSteps) {
  const TrainingState state;
  const auto train = [&](const std::string& name) {
    Graph graph;
    Trainer trainer(graph, state);
    const Tensor loss = square(trainer.parameter(name, Buffer(std::vector{1.F}, {})));
    trainer.adamw(grad(loss, trainer.parameters()), 0.1);
    graph.output("loss", loss);
    return losses(compile(graph, {.device = state.device()}), 5);
  };
  const std::vector<float> first = train("a");
  EXPECT_EQ(train("b"), first);
}

TEST_F(Training, AnUnsuitableCheckpointChangesNothing) {
  const TrainingState state, other;
  const Buffer one(std::vector{1.F}, {1});
  for (const char* name : {"a", "z"}) state.buffer(name, one);
  other.buffer("a", Buffer(DType::F32, {1}));
  other.save(file);
  expect_error([&] { state.load(file); }, {"'z'"});
  other.buffer("z", Buffer(DType::I32, {1}));
  other.save(file);
  expect_error([&] { state.load(file); }, {"'z' is i32[1], not f32[1]"});
  const int64_t version = 2;
  write_safetensors(file,
                    {{"snell.format", {DType::I64, {}, std::as_bytes(std::span(&version, 1))}}});
  expect_error([&] { state.load(file); }, {"version 2", "newer"});
  EXPECT_EQ(state.buffers().at("a").values<float>()[0], 1);
}

TEST_F(Training, NamesAMistake) {
  Graph graph;
  Trainer trainer(graph, TrainingState());
  const Tensor w = trainer.parameter("w", Buffer(DType::F32, {2}));
  expect_error([&] { trainer.parameter("w", Buffer(DType::F32, {3})); }, {"f32[2], not f32[3]"});
  expect_error([&] { trainer.sgd({{"v", w}}, 0.1); }, {"no parameter 'v'"});
  expect_error([&] { trainer.sgd({{"w", sum(w)}}, 0.1); }, {"'w' is [2]", "gradient []"});
  expect_error([&] { trainer.adamw({{"w", w}}, 0.1, {.beta2 = 1}); }, {"beta2"});
}

}  // namespace
}  // namespace snell
