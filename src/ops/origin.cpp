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
          [](const Scatter& p) { return Named(fmt::format("scatter {}", p.mode()), p.axis); },
          [](const Detach&) { return Named("detach", 0); },
          [](const External&) { return Named("external", 0); },
      },
      node.primitive);
  Origin origin = origin_from(graph, op, node.operands, axis);
  if (const auto* p = node.as<Input>()) origin.name = p->name;
  if (const auto* p = node.as<Constant>()) origin.data = p->data;
  if (const auto* p = node.as<State>())
    std::tie(origin.name, origin.data) = std::tie(p->name, p->data);
  return origin;
}

Contents contents_of(const Graph& graph) {
  const GraphData& data = GraphAccess::data(graph);
  Contents all;
  for (int id = 0; id < std::ssize(data.nodes); id++)
    all.tensors.push_back(GraphAccess::tensor(graph, id));
  for (const auto& [name, id] : data.outputs) all.outputs[name] = all.tensors[id];
  for (const auto& [state, id] : data.updates)
    all.updates.emplace_back(all.tensors[state], all.tensors[id]);
  for (const auto& [id, message] : data.checks) all.checks.emplace_back(all.tensors[id], message);
  return all;
}

int64_t typical_size(const Dim& size) { return typical(size); }
std::vector<Dim> axes_of(const Shape& shape) { return make_axes(shape); }

IndexMap index_map_of(const Tensor& x, const std::vector<Dim>& at) {
  const Node& node = GraphAccess::data(x.graph()).nodes[number_of(x)];
  const auto* view = node.as<primitive::View>();
  const auto* iota = node.as<primitive::Iota>();
  if ((!view && !iota) || at.size() != node.shape.size())
    fail("index_map_of: {} is not a view or an iota of {} axes", ops::describe(x), at.size());
  IndexMap map = view ? IndexMap{view->index, view->guards} : IndexMap{{iota->value}};
  if (at == make_axes(node.shape)) return map;
  for (std::vector<Dim>* list : {&map.index, &map.guards}) {
    for (Dim& e : *list) {
      e = substitute(e, [&](const Atom& atom) {
        return atom.kind == Atom::Kind::Axis ? std::optional(at[atom.id]) : std::nullopt;
      });
    }
  }
  return map;
}

Graph with_symbols_of(const Graph& graph) {
  Graph blank;
  GraphAccess::data(blank).symbols = GraphAccess::data(graph).symbols;
  GraphAccess::data(blank).from_file = GraphAccess::data(graph).from_file;
  return blank;
}

Tensor remake(const Graph& graph, const Tensor& x, const Shape& shape,
              const std::vector<Tensor>& operands, const IndexMap& map) {
  using namespace primitive;
  Primitive made = GraphAccess::data(x.graph()).nodes[number_of(x)].primitive;
  if (std::holds_alternative<Constant>(made) || std::holds_alternative<State>(made))
    fail("remake: a constant or a state is made by its graph, from a buffer");
  if (std::holds_alternative<Iota>(made)) {
    if (map.index.size() != 1) fail("remake: an iota has one index, not {}", map.index.size());
    return ops::iota(graph, shape, map.index[0], x.dtype());
  }
  if (auto* view = std::get_if<View>(&made)) *view = {map.index, map.guards, view->fill};
  return add_node(graph, std::move(made), x.dtype(), shape, operands);
}

Tensor view_of(const Tensor& x, const Shape& shape, const IndexMap& map) {
  if (map.guards.empty()) return ops::view(x, shape, map.index);
  return add_node(x.graph(), primitive::View{map.index, map.guards, {}}, x.dtype(), shape, {x});
}

Tensor external(const Tensor& x, ExternalCall call) {
  if (!call) fail("external: there is nothing to call");
  return add_node(x.graph(), primitive::External{std::make_shared<ExternalCall>(std::move(call))},
                  x.dtype(), x.shape(), {x});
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

Tensor same_as(const Tensor& plainer, const Tensor& result) {
  return ops::named("same", {plainer}, result);
}

}  // namespace snell
