// The compiler's tests lean on random graphs and on `agrees`, so those are tested first.
#include "random_graph.hpp"

#include <set>

#include "graph/node.hpp"
#include "snell/ops.hpp"

namespace snell {
namespace {

/// A fair way to run `graph`: every float of over 8 bits is kept in f64 until it leaves.
Graph without_roundings(const Graph& graph) {
  const GraphData& source = GraphAccess::data(graph);
  Graph wide;
  GraphAccess::data(wide).symbols = source.symbols;
  const auto widened = [](DType type) {
    return is_float(type) && !is_byte_float(type) ? DType::F64 : type;
  };
  std::vector<Tensor> stored, values;
  for (const Node& node : source.nodes) {
    const auto* map = node.as<primitive::Map>();
    const bool keeps_type = node.operands.empty() || (map && map->op == Op::Bitcast);
    std::vector<Tensor> operands;
    for (const int id : node.operands)
      operands.push_back(keeps_type ? to(stored[id], source.nodes[id].type) : values[id]);
    const DType type = keeps_type ? node.type : widened(node.type);
    stored.push_back(add_node(wide, node.primitive, type, node.shape, operands));
    values.push_back(to(stored.back(), widened(type)));
  }
  const auto result = [&](int id) { return to(values[id], source.nodes[id].type); };
  for (const auto& [name, id] : source.outputs) wide.output(name, result(id));
  for (const auto& [state, id] : source.updates) wide.update(stored[state], result(id));
  return wide;
}

Runner interpreter_of(const Graph& graph) {
  return [graph](const Buffers& inputs) { return interpret(graph, inputs); };
}

TEST(RandomGraph, AgreesWithItselfRunWithoutRoundings) {
  for (uint64_t seed = 0; seed < 60; seed++) {
    const RandomGraph random = random_graph(seed);
    EXPECT_TRUE(agrees(random, interpreter_of(without_roundings(random.graph)), seed % 4));
  }
}

TEST(RandomGraph, ToleranceIsTightEnoughToNoticeAnErrorOfOneTwentieth) {
  int noticed = 0;
  int spoiled = 0;
  for (uint64_t seed = 0; seed < 30; seed++) {
    const RandomGraph random = random_graph(seed);
    bool changed = false;
    const auto spoil = [&](const Buffers& inputs) {
      Buffers outputs = interpret(random.graph, inputs);
      Buffer& last = outputs.rbegin()->second;
      if (!is_float(last.dtype())) return outputs;
      std::vector<double> values = last.to_doubles();
      for (double& value : values) {
        changed |= value != 0;
        value *= 1.05;
      }
      last = Buffer::from_doubles(last.dtype(), last.shape(), values);
      return outputs;
    };
    noticed += agrees(random, spoil, 0) ? 0 : 1;
    spoiled += changed ? 1 : 0;
  }
  EXPECT_GE(spoiled, 15);
  EXPECT_GE(noticed, spoiled * 0.8);
}

TEST(RandomGraph, ASeedAlwaysGivesTheSameGraph) {
  EXPECT_EQ(random_graph(7).graph.str(), random_graph(7).graph.str());
  EXPECT_NE(random_graph(7).graph.str(), random_graph(8).graph.str());
}

TEST(RandomGraph, ReachesEveryPrimitiveFunctionAndType) {
  std::set<size_t> primitives;
  std::set<Op> functions;
  std::set<DType> types;
  for (uint64_t seed = 0; seed < 300; seed++) {
    const RandomGraph random = random_graph(seed);
    const GraphData& graph = GraphAccess::data(random.graph);
    const std::vector<bool> live = graph.live();
    for (size_t id = 0; id < live.size(); id++) {
      if (!live[id]) continue;
      primitives.insert(graph.nodes[id].primitive.index());
      types.insert(graph.nodes[id].type);
      if (const auto* map = graph.nodes[id].as<primitive::Map>()) functions.insert(map->op);
    }
  }
  EXPECT_EQ(primitives.size(), std::variant_size_v<Primitive> - 1);  // All but External.
  EXPECT_EQ(functions.size(), static_cast<size_t>(Op::Rsqrt) + 1);
  EXPECT_EQ(types.size(), static_cast<size_t>(DType::F64) + 1);
}

TEST(Agrees, NoticesAStateThatWasNotUpdated) {
  Graph graph;
  const Tensor count = graph.state("count", Buffer(DType::I32, {1}));
  graph.update(count, count + 1);
  EXPECT_TRUE(agrees(graph, interpreter_of(graph), {}));
  EXPECT_FALSE(agrees(graph, [](const Buffers&) { return Buffers(); }, {}));
}

TEST(Agrees, AllowsASumToRoundButNotACopy) {
  const Buffers inputs = {{"x", Buffer(std::vector<float>{1, 2}, {2})}};
  const auto gives = [](float value) -> Runner {
    return [=](const Buffers&) { return Buffers{{"y", Buffer(std::vector{value}, {})}}; };
  };
  Graph sums;
  sums.output("y", sum(sums.input("x", {2})));
  EXPECT_TRUE(agrees(sums, gives(3.0000003F), inputs));
  EXPECT_FALSE(agrees(sums, gives(3.00001F), inputs));
  EXPECT_FALSE(agrees(sums, gives(std::numeric_limits<float>::quiet_NaN()), inputs));
  Graph copies;
  copies.output("y", select(copies.input("x", {2}), 0, 1));
  EXPECT_FALSE(agrees(copies, gives(2.0000003F), inputs));
}

}  // namespace
}  // namespace snell
