// External calls, on which the collectives stand.
#include "snell/external.hpp"

#include "snell/estimate.hpp"
#include "support.hpp"

namespace snell::distributed {
namespace {

TEST(ExternalCall, RunsInOrderInEveryRunAndNeverInATiming) {
  std::string calls;
  const auto adding = [&](char name) {
    return [&calls, name](void* data, size_t bytes, void*) {
      calls += name + std::to_string(bytes);
      static_cast<float*>(data)[1] += 10;
    };
  };
  Graph graph;
  const Tensor x = graph.input("x", {graph.symbol("n", 2)});
  const Tensor twice = external(external(x, adding('a')), adding('b'));
  external(x, adding('c'));
  graph.output("y", twice + x);
  const Buffers inputs = {{"x", Buffer(std::vector<float>{1, 2, 3}, {3})}};
  const Program program = compile(graph, {.device = Device("cpu", 1)});
  program.time({inputs});
  for (const Buffers& result : {program.run(inputs), program.run(inputs), interpret(graph, inputs)})
    EXPECT_THAT(result.at("y").values<float>(), testing::ElementsAre(2, 24, 6));
  EXPECT_EQ(calls, "a12b12c12a12b12c12a12b12c12");
  expect_error([&] { graph.save(testing::TempDir() + "external.snell"); }, {"cannot be saved"});
  expect_error([&] { Shards(rank_device()).choose(graph); }, {"cannot be split"});
}

TEST(Estimate, GrowsWithTheWork) {
  const auto seconds = [](int64_t size) {
    Graph graph;
    graph.output("y", matmul(graph.input("a", {size, size}), graph.input("b", {size, size})));
    return estimate_seconds(graph, {.device = Device("cpu", 1)});
  };
  EXPECT_THAT(seconds(512) / seconds(256), testing::AllOf(testing::Gt(4), testing::Lt(16)));
}

}  // namespace
}  // namespace snell::distributed
