// What the search chooses.
#include <fmt/core.h>

#include "snell/origin.hpp"
#include "support.hpp"

namespace snell::distributed {
namespace {

/// Blocks of two products, on an input of [rows, width].
struct Blocks {
  Blocks(int64_t rows, int64_t width, int64_t hidden, int count)
      : x(graph.input("x", {rows, width})) {
    Tensor y = x;
    for (int block = 0; block < count; block++) {
      ups.push_back(graph.constant(noise({hidden, width}, 2 * block, 0.05)));
      const Tensor down = graph.constant(noise({width, hidden}, 2 * block + 1, 0.05));
      y = y + linear(relu(linear(y, ups.back())), down);
    }
    graph.output("y", y);
  }

  Graph graph;
  Tensor x;
  std::vector<Tensor> ups;
};

Plan planned(const Graph& graph, double memory, Link link) {
  Shards shards({Device("cpu", 1), 2, 2, memory, link});
  shards.choose(graph);
  return shards.plans()[0];
}

TEST(Search, SuitsTheShapesTheLinksAndTheMemory) {
  if (World().size() > 1) GTEST_SKIP() << "a described cluster needs no ranks";
  constexpr Link fast{1e-6, 1e10}, slow{1e-2, 1e6};
  const Blocks tall(512, 32, 64, 2), wide(1, 256, 1024, 2);
  const auto first_axis = [](const Plan& plan) {
    return plan.split.axes.empty() ? -1 : number_of(plan.split.axes[0].tensor);
  };
  EXPECT_EQ(first_axis(planned(tall.graph, 1e9, fast)), number_of(tall.x));
  EXPECT_EQ(planned(wide.graph, 1e9, fast).constant_bytes, 2 << 20);
  EXPECT_EQ(planned(wide.graph, 1e9, slow).runs[0].collectives, 0);
  // A cut between the blocks sends the least.
  EXPECT_EQ(planned(Blocks(1, 256, 256, 8).graph, 3e6, slow).split.stages, 2);
  expect_error([&] { planned(wide.graph, 1e6, fast); },
               {"over 2 device(s) needs 2", "may use 1000000"});
  expect_error([&] { planned(wide.graph, 1e9, {}); }, {"links need a bandwidth"});
}

TEST(Search, FitsWhatOneRankCannotHoldAndTimesTheBestFew) {
  const Blocks model(2, 64, 96, 1);
  Shards shards(rank_device(), 0.7 * 2 * 64 * 96 * sizeof(float));
  if (World().size() == 1)
    return expect_error([&] { shards.choose(model.graph); }, {"out of memory"});
  shards.choose(model.graph, {.search = std::chrono::seconds(World().size() == 2)});
  for (const Plan& plan : World().size() == 2 ? shards.plans() : std::vector<Plan>())
    EXPECT_LE(shards.plans()[0].runs[0].measured_seconds.value(),
              plan.runs[0].measured_seconds.value());
  EXPECT_LE(shards.plans()[0].bytes, shards.memory());
  EXPECT_TRUE(agrees(model.graph, runner_of(shards, model.graph), {{"x", noise({2, 64}, 1)}}));
}

/// It needs a core for each rank, and a quiet machine.
TEST(Search, DISABLED_ChoosesWithinATenthOfTheBestOfAllSplits) {
  const int ranks = World().size();
  for (const auto& [rows, width, hidden] :
       {std::array<int64_t, 3>{1, 512, 2048}, {512, 64, 128}, {32, 256, 1024}, {1, 16, 32}}) {
    const Blocks model(rows, width, hidden, 2);
    // Each order of each subset of the axes, and the pipelines.
    std::vector<Split> splits = {{{ranks}}, {{}, {}, ranks}};
    const std::vector<Split::Axis> axes[] = {
        {{model.x, 0}}, {{model.x, 1}}, {{model.ups[0], 0}, {model.ups[1], 0}}};
    const std::function<void(Split, int)> extend = [&](const Split& split, int used) {
      for (int next = rows == 1; next < 3; next++) {
        if (used >> next & 1) continue;
        Split longer = split;
        longer.axes.insert(longer.axes.end(), axes[next].begin(), axes[next].end());
        splits.push_back(longer);
        extend(longer, used | 1 << next);
      }
    };
    extend({{ranks}}, 0);
    for (const int count : {2, 8}) {
      if (rows > 1) splits.push_back({{}, {{model.x, 0, {}, true}}, ranks, count});
    }

    Shards quick(rank_device()), timed(rank_device());
    quick.choose(model.graph);
    timed.choose(model.graph, {.search = std::chrono::seconds(1)});
    splits.insert(splits.begin(), {timed.plans()[0].split, quick.plans()[0].split});
    std::vector<double> seconds(splits.size(), INFINITY);
    for (int round = 0; round < 2; round++) {
      for (size_t i = 0; i < splits.size(); i++)
        seconds[i] =
            std::min(seconds[i], *timed.measure(model.graph, splits[i]).runs[0].measured_seconds);
    }
    const double best = std::ranges::min(seconds);
    EXPECT_LE(seconds[0], 1.1 * best);
    if (World().rank() > 0) continue;
    fmt::print(
        "[{}, {}] by {}: {} splits, {:.1f} to {:.1f} µs; the choice {:.2f}× the best, untimed "
        "{:.2f}×\n",
        rows, width, hidden, splits.size() - 2, 1e6 * best, 1e6 * std::ranges::max(seconds),
        seconds[0] / best, seconds[1] / best);
  }
}

}  // namespace
}  // namespace snell::distributed
