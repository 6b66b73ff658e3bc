// The parts of a model's graph that have a definition of their own: sampling.
#include <cmath>
#include <random>

#include "models/sampling.hpp"
#include "snell/ops.hpp"
#include "support.hpp"

namespace snell::models {
namespace {

constexpr int64_t vocabulary = TinyModel::vocabulary;

Program compile_for_test(const Graph& graph) {
  return compile(graph, {.device = Device(test_device())});
}

Buffer scalar(float value) { return {std::vector{value}, {}}; }

/// What transformers keeps, by sorting.
std::vector<double> kept_by_sorting(const std::vector<float>& logits, float temperature, int top_k,
                                    double top_p) {
  std::vector<float> sorted = logits;
  std::sort(sorted.rbegin(), sorted.rend());
  std::erase_if(sorted, [least = sorted[top_k - 1]](float logit) { return logit < least; });
  const auto weight = [&](float logit) { return std::exp((logit - sorted[0]) / temperature); };
  double missing = 0;
  for (const float logit : sorted) missing += top_p * weight(logit);
  size_t count = 0;
  while (missing > 0) missing -= weight(sorted.at(count++));
  std::vector<double> kept;
  for (const float logit : logits) kept.push_back(logit >= sorted[count - 1]);
  return kept;
}

TEST(Sampling, TopKAndTopPKeepWhatSortingKeeps) {
  Graph graph;
  const SamplingTensors values{graph.input("temperature", {}), graph.input("top_k", {}),
                               graph.input("top_p", {})};
  graph.output("kept",
               kept_tokens(graph.input("logits", {vocabulary}), {true, true, true}, values));
  const Program program = compile_for_test(graph);

  std::mt19937 random(1);
  for (int round = 0; round < 24; round++) {
    // All negative, mixed or all positive; in every fourth round with many ties.
    std::normal_distribution<float> normal(30.0f * (round % 3 - 1), 2);
    std::vector<float> logits(vocabulary);
    for (float& logit : logits) logit = round % 4 ? normal(random) : std::floor(normal(random));
    logits[random() % vocabulary] = -INFINITY;
    const int top_k = 2 + static_cast<int>(random() % (round % 2 ? 20 : vocabulary - 2));
    const float top_p = round == 0 ? 1e-20f : static_cast<float>(1 + random() % 99) / 100;
    const float temperature = round % 5 ? 3.0f : 0.7f;
    const Buffers result = program.run({{"logits", Buffer(logits, {vocabulary})},
                                        {"temperature", scalar(temperature)},
                                        {"top_k", scalar(static_cast<float>(top_k))},
                                        {"top_p", scalar(top_p)}});
    EXPECT_EQ(result.at("kept").to_doubles(), kept_by_sorting(logits, temperature, top_k, top_p))
        << "round " << round;
  }
}

TEST(Sampling, AFilterDoesNotHideALogitThatIsNotFinite) {
  for (const float broken : {NAN, -NAN, INFINITY}) {
    Graph graph;
    const Tensor logits = graph.constant(Buffer(std::vector<float>{1, 2, broken, 3}, {4}));
    const Tensor half = full(graph, {}, 0.5);
    const SamplingTensors values{half, half * 4, half, half, full(graph, {4}, 0.5)};
    graph.output("id",
                 checked(logits, unsqueeze(sample(logits, {true, true, true, true}, values), 0)));
    EXPECT_EQ(interpret(graph, {}).at("id").values<int32_t>()[0], -1) << broken;
  }
}

TEST(Sampling, DrawsFollowTheSoftmaxAtTheTemperature) {
  constexpr int draws = 4000;
  const std::vector<double> shares = {0.1, 0.2, 0.3, 0.4};
  std::vector<float> logits;
  for (const double share : shares) logits.push_back(static_cast<float>(2 * std::log(share)));
  Graph graph;
  const Tensor counter = graph.input("counter", {}, DType::I32);
  const SamplingTensors values{.temperature = full(graph, {}, 2.0),
                               .uniform = rand({4}, full(graph, {}, 7), counter)};
  graph.output("id", sample(graph.input("logits", {4}), {.temperature = true}, values));
  const Program program = compile_for_test(graph);

  std::vector<double> seen(4);
  for (int draw = 0; draw < draws; draw++) {
    const Buffers result =
        program.run({{"logits", Buffer(logits, {4})}, {"counter", Buffer(std::vector{draw}, {})}});
    seen.at(result.at("id").values<int32_t>()[0]) += 1.0 / draws;
  }
  EXPECT_THAT(seen, testing::Pointwise(testing::DoubleNear(0.03), shares));
}

}  // namespace
}  // namespace snell::models
