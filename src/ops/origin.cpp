#include "snell/origin.hpp"

#include <algorithm>

#include "ops/primitives.hpp"

namespace snell {

int64_t number_of(const Tensor& x) { return GraphAccess::node(x.graph(), x); }

namespace {

Origin origin_from(const Graph& graph, std::string op, const std::vector<int>& operands, int axis) {
  Origin origin{std::move(op), {}, axis};
  for (const int operand : operands) origin.operands.push_back(GraphAccess::tensor(graph, operand));
  return origin;
}

}  // namespace

Origin primitive_of(const Tensor& x) {
  using namespace primitive;
  using Named = std::pair<std::string, int>;
  const Graph graph = x.graph();
  const Node& node = GraphAccess::data(graph).nodes[number_of(x)];
  const auto [op, axis] = std::visit(
      Overloaded{
          [](const Input&) { return Named("input", 0); },
          [](const Constant&) { return Named("constant", 0); },
          [](const State&) { return Named("state", 0); },
          [](const Literal&) { return Named("literal", 0); },
          [](const Iota&) { return Named("iota", 0); },
          [](const Map& p) { return Named(info(p.op).name, 0); },
          [](const Reduce& p) { return Named(fmt::format("reduce {}", info(p.op).name), p.axis); },
          [](const Scan& p) { return Named(fmt::format("scan {}", info(p.op).name), p.axis); },
          [](const View&) { return Named("view", 0); },
          [](const Gather& p) { return Named("gather", p.axis); },
          [](const Scatter& p) { return Named(p.add ? "scatter add" : "scatter set", p.axis); },
          [](const Detach&) { return Named("detach", 0); },
      },
      node.primitive);
  return origin_from(graph, op, node.operands, axis);
}

std::optional<Origin> named_op_of(const Tensor& x) {
  const Graph graph = x.graph();
  const auto& names = GraphAccess::data(graph).names;
  const auto found = names.find(GraphAccess::node(graph, x));
  if (found == names.end()) return std::nullopt;
  return origin_from(graph, std::string(found->second.op), found->second.operands,
                     found->second.axis);
}

Tensor ops::named(Name op, const std::vector<Tensor>& operands, const Tensor& result, int axis) {
  const Graph graph = result.graph();
  const int own = GraphAccess::node(graph, result);
  GraphData::OpName name{op, {}, axis};
  for (const Tensor& operand : operands) name.operands.push_back(GraphAccess::node(graph, operand));
  if (is_float(result.dtype()) && std::ranges::count(name.operands, own) == 0)
    GraphAccess::data(graph).names[own] = std::move(name);
  return result;
}

}  // namespace snell
