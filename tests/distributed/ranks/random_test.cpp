// Random graphs, split at random.
#include "random_graph.hpp"
#include "snell/origin.hpp"
#include "support.hpp"

namespace snell::distributed {
namespace {

Split random_split(const Graph& graph, int ranks, std::mt19937& random) {
  Split split{.mesh = {1, 1}, .micro_batches = static_cast<int>(1 + random() % 3)};
  for (int rest = ranks, factor = 2; rest > 1; factor += rest % factor != 0) {
    if (rest % factor != 0) continue;
    rest /= factor;
    *std::array{&split.mesh[0], &split.mesh[0], &split.mesh[1], &split.stages}[random() % 4] *=
        factor;
  }
  const std::vector<Tensor> tensors = contents_of(graph).tensors;
  for (int tries = 0; tries < 12 && split.axes.size() < 5; tries++) {
    const Tensor& x = tensors[random() % tensors.size()];
    if (x.dim() == 0) continue;
    const std::vector<int> across[] = {{0}, {0}, {0}, {1}, {0, 1}, {}};
    Split::Axis axis{x, static_cast<int>(random() % x.dim()), across[random() % 6]};
    axis.in_micro_batches = axis.across.empty() || random() % 5 == 0;
    try {
      Shards(rank_device()).choose(graph, {{ranks, 1}, {axis}});
      split.axes.push_back(axis);
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), testing::HasSubstr("cannot be split"));
    }
  }
  return split;
}

/// Returns the number of collectives.
int expect_agreement(uint64_t seed, Engine engine) {
  const RandomGraph random = random_graph(seed);
  std::mt19937 dice(seed);
  const Split split = random_split(random.graph, World().size(), dice);
  Plan plan;
  const auto run = [&](const Buffers& inputs) {
    Shards shards(rank_device());
    shards.choose(random.graph, split);
    plan = shards.plans()[0];
    const Buffers outputs = runner_of(shards, random.graph, engine)(inputs);
    shards.collect();
    return outputs;
  };
  EXPECT_TRUE(agrees(random, run, seed % 4)) << plan.description;
  return plan.runs[0].collectives;
}

/// $SNELL_TEST_SEEDS, which is "first:count", or else some that differ with the number of ranks.
std::pair<uint64_t, uint64_t> seeds(uint64_t count) {
  uint64_t first = 1000 * World().size();
  char colon = 0;
  if (const char* text = std::getenv("SNELL_TEST_SEEDS"))
    std::istringstream(text) >> first >> colon >> count;
  return {first, count};
}

TEST(RandomGraphs, AgreeWithOneDevice) {
  const auto [first, count] = seeds(25);
  uint64_t communicating = 0;
  for (uint64_t seed = first; seed < first + count; seed++)
    communicating += expect_agreement(seed, Engine::Interpreter) > 0;
  EXPECT_GE(communicating, count / 2);
}

TEST(RandomGraphs, AgreeWithOneDeviceWhenCompiled) {
  const auto [first, count] = seeds(1);
  for (uint64_t seed = first; seed < first + count; seed++)
    expect_agreement(seed, Engine::Compiler);
}

}  // namespace
}  // namespace snell::distributed
