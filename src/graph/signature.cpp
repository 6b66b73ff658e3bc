// What is checked before every run: the inputs' types and shapes against the graph's signature.
#include <algorithm>
#include <ranges>

#include "graph/node.hpp"

namespace snell {
namespace {

using namespace primitive;
constexpr int64_t unknown = -1;

/// If `extent` grows with just one symbol that is still unknown, finds the least value of it that
/// reaches `size`.
void solve(const Dim& extent, int64_t size, std::vector<int64_t>& values) {
  const Atom* wanted = nullptr;
  bool alone = true;
  for_each_atom(extent, [&](const AtomPtr& atom) {
    if (atom->kind != Atom::Kind::Symbol || values[atom->id] != unknown) return;
    alone &= !wanted || wanted->id == atom->id;
    wanted = atom.get();
  });
  if (!wanted || !alone) return;
  int64_t& value = values[wanted->id];
  const auto at = [&](int64_t x) {
    value = x;
    return evaluate(extent, values);
  };
  const int64_t sign = at(wanted->min + 1) < at(wanted->min) ? -1 : 1;
  const auto falls_short = [&](int64_t x) { return sign * at(x) < sign * size; };
  int64_t high = 1;
  while (high < (int64_t{1} << 48) && falls_short(high)) high *= 2;
  const auto below_high = std::views::iota(int64_t{0}, high);
  value = std::ranges::partition_point(below_high, falls_short) - below_high.begin();
}

}  // namespace

Signature::Signature(const GraphData& graph) : symbols(graph.symbols) {
  if (graph.from_file) accesses = accesses_of(graph);
  for (const auto& [condition, message] : graph.checks) check_messages.push_back(message);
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
    if (std::ranges::count(inputs, entry.first, &Port::name) == 0) {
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

}  // namespace snell
