// What the planner stores, and that its work stays in proportion to the graph.
#include "devices.hpp"
#include "runtime_support.hpp"

namespace snell {
namespace {

using namespace runtime_support;

class Planning : public testing::TestWithParam<Device> {
 protected:
  Program compiled() const { return compile(graph_, {.device = GetParam()}); }
  Graph graph_;
};

TEST_P(Planning, NaiveAttentionNeverStoresItsScores) {
  for (const int64_t length : {4096, 40960}) {
    for (const auto& [size, causal] : {std::pair(64, false), std::pair(128, true)}) {
      graph_ = Graph();
      const auto input = [&, size = size](const char* name) {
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
