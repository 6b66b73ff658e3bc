// What a run checks about its data: indices against their ranges, and the conditions that were
// given to Graph::require. Each check becomes a fault, a bool with no axes that is true if it has
// failed.
#include <algorithm>
#include <set>

#include "graph/node.hpp"

namespace snell {
namespace {

using namespace primitive;
constexpr int no_fault = -1;

/// Whether the index is Select(u < last, u, last) for an unsigned u, or is masked to no more than
/// `last`, and then perhaps rearranged or widened.
bool is_clamped(const GraphData& graph, const Node& index, const Expr& last) {
  const auto is = [](const Node& node, Op op) {
    return node.as<Map>() && node.as<Map>()->op == op;
  };
  if (index.as<View>() && index.as<View>()->guards.empty())
    return is_clamped(graph, graph.nodes[index.operands[0]], last);
  if (is(index, Op::Cast) && size_of(index.type) > size_of(graph.nodes[index.operands[0]].type))
    return is_clamped(graph, graph.nodes[index.operands[0]], last);
  if (is(index, Op::And)) {
    const auto* mask = graph.nodes[index.operands[1]].as<Literal>();
    return mask && mask->value.bits >= 0 && mask->value.bits <= last.min();
  }
  if (!is(index, Op::Select) || is_signed(index.type)) return false;
  const Node& test = graph.nodes[index.operands[0]];
  const Node& bound = graph.nodes[index.operands[2]];
  return is(test, Op::LessThan) &&
         test.operands == std::vector{index.operands[1], index.operands[2]} &&
         (bound.as<Iota>() ? bound.as<Iota>()->value == last
                           : bound.as<Literal>() && bound.as<Literal>()->value.bits == last);
}

int add_negation(GraphData& graph, int truth) {
  const Shape shape = graph.nodes[truth].shape;
  const int yes = graph.add({Literal{{1}}, DType::Bool, shape, {}});
  return graph.add({Map{Op::Xor}, DType::Bool, shape, {truth, yes}});
}

/// Whether any element is true.
int add_any(GraphData& graph, int truths) {
  for (Shape shape = graph.nodes[truths].shape; !shape.empty();) {
    shape.pop_back();
    truths =
        graph.add({Reduce{Op::Max, static_cast<int>(shape.size())}, DType::Bool, shape, {truths}});
  }
  return truths;
}

/// Either of the two may be `no_fault`.
int add_either(GraphData& graph, int a, int b) {
  if (a == no_fault || b == no_fault || a == b) return std::max(a, b);
  return graph.add({Map{Op::Or}, DType::Bool, {}, {a, b}});
}

/// `instead` if the fault is true, and else `usual`.
int add_choice(GraphData& graph, int fault, int instead, int usual) {
  const Node like = graph.nodes[usual];
  const int everywhere = graph.add({View{}, DType::Bool, like.shape, {fault}});
  return graph.add({Map{Op::Select}, like.type, like.shape, {everywhere, instead, usual}});
}

/// `no_fault` unless the node is a gather or a scatter whose indices may be out of range.
int add_index_fault(GraphData& graph, const Node& node) {
  if (!node.as<Gather>() && !node.as<Scatter>()) return no_fault;
  const int axis = node.as<Gather>() ? node.as<Gather>()->axis : node.as<Scatter>()->axis;
  const Expr last = graph.nodes[node.operands[0]].shape[axis] - 1;
  const bool clamped = is_clamped(graph, graph.nodes[node.operands[1]], last);
  if (clamped && last.min() >= 0) return no_fault;
  const Shape shape = graph.nodes[node.operands[1]].shape;
  // A clamped index is out of range only if the axis is empty, so checking the index 0 is enough.
  const int index = clamped ? graph.add({Literal{}, DType::I64, shape, {}})
                            : graph.add({Map{Op::Cast}, DType::I64, shape, {node.operands[1]}});
  const auto bound = [&](const Expr& value) {
    return graph.add({Iota{value}, DType::I64, shape, {}});
  };
  const int under = graph.add({Map{Op::LessThan}, DType::Bool, shape, {index, bound(0)}});
  const int over = graph.add({Map{Op::LessThan}, DType::Bool, shape, {bound(last), index}});
  return add_any(graph, graph.add({Map{Op::Or}, DType::Bool, shape, {under, over}}));
}

/// The chain of scatters that leads from `state` to `next`. Empty if the chain holds anything but
/// scatters, views and detaches.
std::vector<int> scatters_between(const GraphData& graph, int state, int next) {
  std::vector<int> scatters;
  for (int id = next; id != state; id = graph.nodes[id].operands[0]) {
    const Node& node = graph.nodes[id];
    if (!node.as<Scatter>() && !node.as<View>() && !node.as<Detach>()) return {};
    if (node.as<Scatter>()) scatters.push_back(id);
  }
  return scatters;
}

/// Indices with which a scatter writes nothing if the fault is true.
int add_guarded_indices(GraphData& graph, int fault, int indices) {
  const Shape shape = graph.nodes[indices].shape;
  const int nowhere = graph.add({Literal{{-1}}, DType::I64, shape, {}});
  return add_choice(graph, fault, nowhere,
                    graph.add({Map{Op::Cast}, DType::I64, shape, {indices}}));
}

}  // namespace

void Graph::require(const Tensor& condition, const std::string& message) {
  int holds = GraphAccess::node(*this, condition);
  if (condition.dtype() != DType::Bool) {
    fail("require: the condition must hold bools, and is {}{}", name_of(condition.dtype()),
         to_string(condition.shape()));
  }
  if (condition.dim() > 0)
    holds = add_negation(*data_, add_any(*data_, add_negation(*data_, holds)));
  data_->checks.emplace(holds, message);
}

GraphData with_check_outputs(const GraphData& graph) {
  GraphData checked = graph;
  const std::vector<bool> live = graph.live();
  // In the order of the nodes, so that a failure comes before those that it causes.
  std::vector<std::pair<int, int>> faults;
  std::set<int> seen = {no_fault};
  const auto note = [&](int fault, int message) {
    if (seen.insert(fault).second) faults.emplace_back(fault, message);
  };
  for (int id = 0, message = 0; id < std::ssize(graph.nodes); id++) {
    if (live[id]) note(add_index_fault(checked, graph.nodes[id]), 0);
    if (graph.checks.contains(id)) note(add_negation(checked, id), ++message);
  }
  if (faults.empty()) return checked;
  int any = no_fault;
  for (const auto& [fault, message] : faults) any = add_either(checked, any, fault);
  checked.outputs[in_range_output] = add_negation(checked, any);
  if (graph.checks.empty()) return checked;
  const auto number = [&](int value) {
    return checked.add({Literal{{value}}, DType::I32, {}, {}});
  };
  int first = number(0);
  for (auto each = faults.rbegin(); each != faults.rend(); ++each)
    first = add_choice(checked, each->first, number(each->second), first);
  checked.outputs[failed_check_output] = first;
  return checked;
}

GraphData with_guarded_updates(const GraphData& graph) {
  // An update by scatters has to stay in place. So on a failure the scatters' indices are disabled,
  // instead of selecting between the old value and the new.
  std::set<int> scatters, scattered_states;
  for (const auto& [state, next] : graph.updates) {
    for (const int scatter : scatters_between(graph, state, next)) {
      scatters.insert(scatter);
      scattered_states.insert(state);
    }
  }
  GraphData guarded{.symbols = graph.symbols, .from_file = graph.from_file};
  const std::vector<bool> live = graph.live();
  std::vector<int> renamed(graph.nodes.size());
  int failed = no_fault;
  for (int id = 0; id < std::ssize(graph.nodes); id++) {
    Node node = graph.nodes[id];
    if (!live[id] && !node.as<Input>()) continue;
    for (int& operand : node.operands) operand = renamed[operand];
    guarded.set_label(graph.label_of(id));
    const int own = add_index_fault(guarded, node);
    if (scatters.contains(id) && failed != no_fault && failed != own)
      node.operands[1] = add_guarded_indices(guarded, failed, node.operands[1]);
    renamed[id] = guarded.add(std::move(node));
    failed = add_either(guarded, failed, own);
    if (const auto check = graph.checks.find(id); check != graph.checks.end()) {
      guarded.checks.emplace(renamed[id], check->second);
      failed = add_either(guarded, failed, add_negation(guarded, renamed[id]));
    }
  }
  if (failed == no_fault) return graph;
  guarded.set_label({});
  for (const auto& [name, id] : graph.outputs) guarded.outputs[name] = renamed[id];
  for (const auto& [state, next] : graph.updates) {
    guarded.updates[renamed[state]] =
        scattered_states.contains(state)
            ? renamed[next]
            : add_choice(guarded, failed, renamed[state], renamed[next]);
  }
  return guarded;
}

}  // namespace snell
