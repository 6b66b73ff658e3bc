// What is checked on every run: the inputs against the signature, and indices against their ranges.
#include <algorithm>

#include "graph/node.hpp"

namespace snell {
namespace {

using namespace primitive;
constexpr int64_t unknown = -1;

/// If `extent` grows with just one symbol that is still unknown, finds the least value of it that
/// reaches `size`.
bool solve(const Dim& extent, int64_t size, std::vector<int64_t>& values) {
  const Atom* wanted = nullptr;
  bool alone = true;
  for_each_atom(extent, [&](const AtomPtr& atom) {
    if (atom->kind != Atom::Kind::Symbol || values[atom->id] != unknown) return;
    alone &= !wanted || wanted->id == atom->id;
    wanted = atom.get();
  });
  if (!wanted || !alone) return false;
  int64_t& value = values[wanted->id];
  const auto at = [&](int64_t x) {
    value = x;
    return evaluate(extent, values);
  };
  const int64_t sign = at(wanted->min + 1) < at(wanted->min) ? -1 : 1;
  int64_t low = 0;
  int64_t high = 1;
  while (high < (int64_t{1} << 48) && sign * at(high) < sign * size) high *= 2;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (sign * at(middle) < sign * size)
      low = middle + 1;
    else
      high = middle;
  }
  value = low;
  return true;
}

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

}  // namespace

Signature::Signature(const GraphData& graph) : symbols(graph.symbols) {
  if (graph.from_file) accesses = accesses_of(graph);
  for (int id = 0; id < std::ssize(graph.nodes); id++) {
    const Node& node = graph.nodes[id];
    if (const auto* input = node.as<Input>())
      inputs.push_back({input->name, node.type, node.shape, graph.updates.contains(id)});
  }
}

std::vector<int64_t> Signature::typical_symbols() const {
  std::vector<int64_t> values;
  for (const Atom& symbol : symbols) values.push_back(offset_of(symbol.a));
  return values;
}

void Signature::check(const std::vector<int64_t>& values) const {
  if (values.size() != symbols.size())
    fail("run: the graph has {} symbols, not {}", symbols.size(), values.size());
  for (const Atom& symbol : symbols) {
    const int64_t value = values[symbol.id];
    if (value == unknown) fail("run: no input's shape gives the symbol '{}'", symbol.name);
    if (value < symbol.min)
      fail("run: the symbol '{}' is {}, under its least value, {}", symbol.name, value, symbol.min);
    if (value > symbol.max)
      fail("run: the symbol '{}' is {}, over its limit of {}", symbol.name, value, symbol.max);
  }
}

std::vector<int64_t> Signature::bind(const Buffers& given) const {
  for (const auto& entry : given) {
    if (std::none_of(inputs.begin(), inputs.end(),
                     [&](const Port& port) { return port.name == entry.first; })) {
      fail("run: there is no input '{}'; the inputs are: {}", entry.first,
           join(inputs, ", ", [](const Port& port) { return port.name; }));
    }
  }
  const auto mismatch = [&](const Port& port) {
    const Buffer& buffer = given.at(port.name);
    fail("run: the input '{}' must be {}{}, not {}[{}]", port.name, name_of(port.type),
         to_string(port.shape), name_of(buffer.dtype()), join(buffer.shape(), ", "));
  };
  for (const Port& port : inputs) {
    const auto found = given.find(port.name);
    if (found == given.end()) fail("run: the input '{}' is missing", port.name);
    if (found->second.dtype() != port.type || found->second.shape().size() != port.shape.size())
      mismatch(port);
  }
  std::vector<int64_t> values(symbols.size(), unknown);
  // Bare symbols come first: an expression such as n / 2 does not fix its symbol.
  for (size_t round = 0; round <= symbols.size(); round++) {
    for (const Port& port : inputs) {
      for (size_t axis = 0; axis < port.shape.size(); axis++) {
        const Atom* atom = as_atom(port.shape[axis]);
        if (round > 0 || (atom && atom->is_variable()))
          solve(port.shape[axis], given.at(port.name).shape()[axis], values);
      }
    }
  }
  check(values);
  for (const Port& port : inputs) {
    if (evaluate(port.shape, values) != given.at(port.name).shape()) mismatch(port);
  }
  return values;
}

GraphData with_index_checks(const GraphData& graph) {
  GraphData checked = graph;
  const std::vector<bool> live = graph.live();
  std::vector<int> faults;
  for (size_t id = 0; id < graph.nodes.size(); id++) {
    const Node& node = graph.nodes[id];
    if (!live[id] || (!node.as<Gather>() && !node.as<Scatter>())) continue;
    const int axis = node.as<Gather>() ? node.as<Gather>()->axis : node.as<Scatter>()->axis;
    const Expr last = graph.nodes[node.operands[0]].shape[axis] - 1;
    const bool clamped = is_clamped(graph, graph.nodes[node.operands[1]], last);
    if (clamped && last.min() >= 0) continue;
    Shape shape = graph.nodes[node.operands[1]].shape;
    // A clamped index is out of range only in an empty axis, as 0 is.
    const int index = clamped ? checked.add({Literal{}, DType::I64, shape, {}})
                              : checked.add({Map{Op::Cast}, DType::I64, shape, {node.operands[1]}});
    const auto bound = [&](const Expr& value) {
      return checked.add({Iota{value}, DType::I64, shape, {}});
    };
    const int under = checked.add({Map{Op::LessThan}, DType::Bool, shape, {index, bound(0)}});
    const int over = checked.add({Map{Op::LessThan}, DType::Bool, shape, {bound(last), index}});
    int fault = checked.add({Map{Op::Or}, DType::Bool, shape, {under, over}});
    while (!shape.empty()) {
      shape.pop_back();
      fault = checked.add(
          {Reduce{Op::Max, static_cast<int>(shape.size())}, DType::Bool, shape, {fault}});
    }
    if (std::find(faults.begin(), faults.end(), fault) == faults.end()) faults.push_back(fault);
  }
  for (const int fault : faults) {
    const auto [entry, is_first] = checked.outputs.try_emplace(in_range_output, fault);
    if (!is_first)
      entry->second = checked.add({Map{Op::Or}, DType::Bool, {}, {entry->second, fault}});
  }
  if (!faults.empty()) {
    const int yes = checked.add({Literal{{1}}, DType::Bool, {}, {}});
    int& result = checked.outputs.at(in_range_output);
    result = checked.add({Map{Op::Xor}, DType::Bool, {}, {result, yes}});
  }
  return checked;
}

void fail_index_out_of_range() {
  fail("run: a gather or a scatter was given an index out of range");
}

}  // namespace snell
