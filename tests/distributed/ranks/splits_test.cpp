// Each kind of split gives what one device gives.
#include "support.hpp"

namespace snell::distributed {
namespace {

class Inference : public testing::Test {
 protected:
  Inference() { graph.output("logits", model.logits); }

  /// Fewer tokens than ranks leave some with none.
  Plan expect_agreement(const Split& split, Engine engine = Engine::Interpreter) {
    Shards shards(rank_device());
    shards.choose(graph, split);
    const Runner run = runner_of(shards, graph, engine);
    for (const int64_t tokens : {5, 1}) {
      const Buffers inputs = {
          {"ids", ids_below(Transformer::vocabulary, {Transformer::batch, tokens}, 1)}};
      if (!expected.contains(tokens)) expected[tokens] = interpret(graph, inputs).at("logits");
      EXPECT_TRUE(matches(run(inputs).at("logits"), expected[tokens],
                          std::vector(expected[tokens].numel(), 1e-4)))
          << shards.plans()[0].str();
    }
    return shards.plans()[0];
  }

  const int ranks = World().size();
  Graph graph;
  Transformer model{graph, graph.symbol("tokens", 1, 8),
                    [&](const std::string&, const Buffer& data) { return graph.constant(data); }};
  std::map<int64_t, Buffer> expected;
};

TEST_F(Inference, EveryKindOfSplitAgreesWithOneDevice) {
  std::map<std::string, Plan> plans;
  for (const auto& [name, split] : model.splits(ranks)) plans[name] = expect_agreement(split);
  // One to join the results; and one after each layer and for the embedding besides.
  EXPECT_EQ(plans["data"].runs[0].collectives, 1);
  EXPECT_EQ(plans["tensor"].runs[0].collectives, Transformer::layers + 2);
  for (const char* name : {"tensor", "pipeline", "data over split weights"}) {
    EXPECT_LT(plans[name].constant_bytes / plans[name].whole_constant_bytes, 0.2 + 1.0 / ranks)
        << name;
  }
}

TEST_F(Inference, ACompiledMeshAgreesWithOneDevice) {
  expect_agreement(model.splits(ranks).at("mesh"), Engine::Compiler);
}

TEST_F(Inference, AnIndexThatNoRankHasIsReported) {
  Shards shards(rank_device());
  shards.choose(graph, model.splits(ranks).at("tensor"));
  const Buffer ids(std::vector<int32_t>{0, 1, Transformer::vocabulary, 3, 4},
                   {Transformer::batch, 1});
  expect_error([&] { runner_of(shards, graph)({{"ids", ids}}); }, {"out of range"});
}

TEST_F(Inference, AWrongSplitIsRefusedWithItsCause) {
  const auto refusal = [&](const Split& split, const std::string& phrase) {
    expect_error([&] { Shards(rank_device()).choose(graph, split); }, {phrase});
  };
  refusal({{ranks + 1}}, "are not " + std::to_string(ranks) + " device");
  refusal({{ranks}, {{model.ids, 0, {1}}}}, "has no dimension 1");
  refusal({{ranks}, {{model.ids, 2}}}, "has no axis 2");
  refusal({{ranks}, {{Graph().input("x", {4}), 0}}}, "another graph");
  refusal({{ranks}, {{graph.input("unused", {4}), 0}}}, "cannot be split");
  refusal({{ranks}, {}, 1, 0}, "micro-batches");
  if (ranks == 1) return;
  graph.output("rank", full(graph, {}, World().rank()));
  refusal({{ranks}}, "rank 1 has another graph");
}

/// Tokens are split, except between their dispatch and their return.
TEST(Experts, SplitAmongRanksAgreeWithOneDevice) {
  constexpr int64_t groups = 7, tokens = 3, experts = 5, width = 6;
  Graph graph;
  const Tensor x = graph.input("x", {groups, tokens, width}), hidden = tanh(x);
  const Tensor gates = softmax(linear(hidden, graph.constant(noise({experts, width}, 1))), -1);
  const Tensor weights = graph.constant(noise({experts, width, width}, 2));
  const Tensor done =
      tanh(einsum("gew,evw->gev", {einsum("gte,gtw->gew", {gates, hidden}), weights}));
  graph.output("y", hidden + einsum("gte,gev->gtv", {gates, done}));

  Shards shards(rank_device());
  shards.choose(graph, {{World().size()}, {{weights, 0}, {x, 0}}});
  EXPECT_TRUE(agrees(graph, runner_of(shards, graph), {{"x", noise({groups, tokens, width}, 3)}}));
  const Plan& plan = shards.plans()[0];
  EXPECT_LT(plan.constant_bytes / plan.whole_constant_bytes, 0.2 + 1.0 / World().size());
}

/// The only collective that moves data even among one rank, so a run that left it out would show.
TEST(Exchange, RunsInACompiledProgramEveryTime) {
  Graph graph;
  const Tensor x = graph.input("x", {7, 5});
  const Tensor y = cumsum(cumsum(x, 1), 0);
  graph.output("y", y);
  Shards shards(rank_device());
  shards.choose(graph, {{World().size()}, {{x, 0}, {y, 1}}});
  const Runner run = runner_of(shards, graph, Engine::Compiler);
  for (unsigned seed = 0; seed < 3; seed++)
    EXPECT_TRUE(agrees(graph, run, {{"x", noise({7, 5}, seed)}}));
  EXPECT_EQ(shards.plans()[0].runs[0].collectives, 2);
}

TEST(Deferred, ARankLoadsOnlyItsOwnRowsAndOnlyOnce) {
  const int ranks = World().size();
  const Buffer whole = noise({8, 3}, 1);
  std::vector<std::pair<int64_t, int64_t>> loads;
  Shards shards(rank_device());
  const Buffer deferred = shards.defer(DType::F32, {8, 3}, [&](int64_t first, int64_t count) {
    loads.emplace_back(first, count);
    return Buffer::wrap(DType::F32, {count, 3}, static_cast<float*>(whole.data()) + 3 * first);
  });
  const auto total = [](const Buffer& data, int axis) {
    Graph graph;
    const Tensor w = graph.constant(data);
    graph.output("y", sum(w * graph.input("x", {3}), axis));
    return std::pair(graph, w);
  };
  const auto [first, w] = total(deferred, 0);
  shards.choose(first, {{ranks}, {{w, 0}}});
  for (const int axis : {0, 1}) {
    EXPECT_TRUE(agrees(total(whole, axis).first, runner_of(shards, total(deferred, axis).first),
                       {{"x", noise({3}, 2)}}));
  }
  EXPECT_THAT(loads, testing::ElementsAre(testing::Pair(8 / ranks * World().rank(), 8 / ranks)));
}

}  // namespace
}  // namespace snell::distributed
