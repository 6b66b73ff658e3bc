#include "analysis.hpp"

#include <algorithm>
#include <numeric>

#include "snell/error.hpp"

namespace snell::distributed {
namespace {

using Kind = Node::Kind;

/// A divisor of both: the greatest, where that can be known.
Dim common_units(const Dim& a, const Dim& b) {
  if (a.constant() && b.constant()) return std::gcd(*a.constant(), *b.constant());
  return divides(a, b) ? a : divides(b, a) ? b : 1;
}

Kind kind_of(const std::string& op) {
  constexpr std::pair<std::string_view, Kind> kinds[] = {
      {"input", Kind::Input},     {"constant", Kind::Constant}, {"state", Kind::State},
      {"literal", Kind::Literal}, {"iota", Kind::Iota},         {"view", Kind::View},
      {"scan", Kind::Scan},       {"reduce", Kind::Reduce},     {"gather", Kind::Gather},
      {"scatter", Kind::Scatter}};
  if (op == "external") throw Error("a graph with an external call cannot be split");
  for (const auto& [name, kind] : kinds) {
    if (op.starts_with(name)) return kind;
  }
  return Kind::Map;
}

/// An axis of a view runs along an axis of its operand if both are always in the same unit.
void tie_view(Node& node) {
  const Shape shape = node.tensor.shape(), source = node.origin.operands[0].shape();
  const std::vector<Dim> axes = axes_of(shape), index = index_map_of(node.tensor, axes).index;
  for (int own = 0; own < node.rank; own++) {
    for (int other = 0; other < std::ssize(source) && node.loops[own].axes[0] < 0; other++) {
      if (shape[own].max() < 2 || index[other].constant() || source[other].max() < 2) continue;
      const Dim units = common_units(shape[own], source[other]);
      const auto unit_of = [&](const Dim& place, const Dim& extent) {
        return extent == units ? place : place / (extent / units);
      };
      if (units.max() < 2 || unit_of(axes[own], shape[own]) != unit_of(index[other], source[other]))
        continue;
      node.loops[own].axes[0] = other;
      node.loops[own].units = units;
    }
  }
}

void add_loops(Node& node) {
  const std::vector<Tensor>& x = node.origin.operands;
  const int axis = node.origin.axis;
  for (const Dim& extent : node.tensor.shape()) {
    const int own = node.rank++;
    Loop& loop = node.loops.emplace_back(Loop{extent});
    if (node.kind == Kind::View) continue;
    std::fill_n(loop.axes.begin(), x.size(), node.kind == Kind::Reduce ? own + (own >= axis) : own);
    if (node.kind == Kind::Gather || node.kind == Kind::Scatter)
      loop.splits = own == axis || x[0].size(own) == x[1].size(own);
  }
  if (node.kind == Kind::View) tie_view(node);
  if (node.kind == Kind::Scan) node.loops[axis].splits = false;
  if (node.kind == Kind::Reduce) node.loops.push_back({x[0].size(axis), {axis, -1, -1}});
  if (node.kind == Kind::Gather) {
    node.loops[axis].axes[0] = -1;
    node.loops.push_back({.extent = x[0].size(axis), .axes = {axis, -1, -1}, .is_indexed = true});
  }
  if (node.kind == Kind::Scatter) {
    // Masked writes have nowhere to go, and sums of 8-bit floats round at every step.
    const DType type = node.tensor.dtype();
    const bool adds = node.origin.op == "scatter add" && !(is_float(type) && size_of(type) == 1);
    node.loops[axis] = {
        .extent = x[0].size(axis), .axes = {axis, -1, -1}, .splits = adds, .is_indexed = true};
    node.loops.push_back({.extent = x[1].size(axis), .axes = {-1, axis, axis}, .splits = adds});
  }
}

Node describe(const Tensor& tensor, Origin origin, Kind kind) {
  Node node{kind, tensor, std::move(origin)};
  for (const Tensor& x : node.origin.operands)
    node.operands.push_back(static_cast<int>(number_of(x)));
  return node;
}

void add_sizes(Node& node) {
  const auto count = [](const Tensor& x) {
    double product = 1;
    for (const Dim& extent : x.shape()) product *= static_cast<double>(typical_size(extent));
    return product;
  };
  node.elements = count(node.tensor);
  node.bytes = node.elements * static_cast<double>(size_of(node.tensor.dtype()));
  node.volume = node.kind == Kind::Reduce    ? count(node.origin.operands[0])
                : node.kind == Kind::Scatter ? count(node.origin.operands[1])
                                             : node.elements;
}

void add_reads(Node& node, const std::vector<Node>& nodes) {
  for (size_t i = 0; i < node.operands.size(); i++) {
    const Node& operand = nodes[node.operands[i]];
    Read itself{node.operands[i]};
    for (int axis = 0; axis < operand.rank; axis++) {
      itself.axes.push_back(axis);
      itself.units.push_back(operand.loops[axis].extent);
    }
    for (const Read& inner : operand.is_light ? operand.reads : std::vector{itself}) {
      Read read{inner.source};
      for (const Loop& loop : node.loops) {
        const int axis = loop.axes[i] < 0 || !loop.splits ? -1 : inner.axes[loop.axes[i]];
        read.axes.push_back(axis);
        read.units.push_back(axis < 0 ? 1 : common_units(loop.units, inner.units[loop.axes[i]]));
      }
      const auto same = [&](const Read& other) {
        return other.source == read.source && other.axes == read.axes && other.units == read.units;
      };
      if (std::ranges::none_of(node.reads, same)) node.reads.push_back(std::move(read));
    }
  }
}

/// Whether it is larger than all that it is made from, as a product of two broadcasts is.
bool outgrows_sources(const Node& node, const std::vector<Node>& nodes) {
  std::map<int, double> sources;
  for (const Read& read : node.reads) sources[read.source] = nodes[read.source].bytes;
  double total = 0;
  for (const auto& [source, bytes] : sources) total += bytes;
  return total < node.bytes;
}

}  // namespace

bool divides(const Dim& a, const Dim& b) {
  return a == b || (a.max() > 0 && b.max() > 0 && b % a == 0 && b / a * a == b);
}

Analysis::Analysis(const Graph& whole) : graph(whole) {
  const Contents contents = contents_of(whole);
  for (const Tensor& tensor : contents.tensors) {
    Origin origin = primitive_of(tensor);
    const Kind kind = kind_of(origin.op);
    nodes.push_back(describe(tensor, std::move(origin), kind));
  }
  for (const auto& [name, value] : contents.outputs)
    nodes.push_back(describe(value, {"result", {value}, 0, name}, Kind::Result));
  for (const auto& [condition, message] : contents.checks)
    nodes.push_back(describe(condition, {"check", {condition}, 0, message}, Kind::Result));
  for (const auto& [state, value] : contents.updates) {
    nodes.push_back(describe(value, {"result", {value}}, Kind::Result));
    nodes.back().target = static_cast<int>(number_of(state));
  }

  std::vector<int> users(nodes.size()), folds(nodes.size());
  for (size_t id = nodes.size(); id-- > 0;) {
    const Node& node = nodes[id];
    if (node.kind == Kind::Result) users[id]++;
    if (node.target >= 0) users[node.target]++;
    for (const int operand : users[id] > 0 ? node.operands : std::vector<int>()) {
      users[operand]++;
      folds[operand] += node.kind == Kind::Reduce;
    }
  }

  constexpr int longest_light_chain = 64;
  constexpr size_t most_light_reads = 16;
  std::vector<int> chain(nodes.size());
  for (int id = 0; id < std::ssize(nodes); id++) {
    Node& node = nodes[id];
    if (users[id] == 0) continue;
    add_loops(node);
    add_sizes(node);
    if (node.kind == Kind::Result && (node.target < 0 || !nodes[node.target].is_buffer())) {
      for (Loop& loop : node.loops) loop.splits = false;
    }
    add_reads(node, nodes);
    for (const int operand : node.operands) {
      const Node& x = nodes[operand];
      if (x.is_light) chain[id] = std::max(chain[id], chain[operand] + 1);
      node.is_decision |=
          !is_float(node.tensor.dtype()) && (x.is_decision || is_float(x.tensor.dtype()));
    }
    const bool only_folded = users[id] == 1 && folds[id] == 1;
    node.is_light = node.kind == Kind::Literal || node.kind == Kind::Iota ||
                    node.kind == Kind::View ||
                    (node.kind == Kind::Map && (only_folded || outgrows_sources(node, nodes)));
    node.is_light &= chain[id] < longest_light_chain && node.reads.size() <= most_light_reads;
    if (!node.is_light) heavy.push_back(id);
  }
  add_colours();
}

void Analysis::add_colours() {
  // A union-find, whose sets are numbered in `colour` for the time being.
  std::vector<int> parent;
  std::vector<Dim> units;
  for (const int id : heavy) {
    for (Loop& loop : nodes[id].loops) {
      if (!loop.splits || loop.extent.max() < 2) continue;
      parent.push_back(loop.colour = static_cast<int>(parent.size()));
      units.push_back(loop.extent);
    }
  }
  const auto root = [&](int set) {
    while (parent[set] != set) set = parent[set] = parent[parent[set]];
    return set;
  };
  const auto tie = [&](const Loop& a, const Loop& b, const Dim& between) {
    if (a.colour < 0 || b.colour < 0) return;
    const int x = root(a.colour), y = root(b.colour);
    const Dim shared = common_units(common_units(units[x], units[y]), between);
    if (shared.max() < 2) return;
    parent[y] = x;
    units[x] = shared;
  };
  for (const int id : heavy) {
    const Node& node = nodes[id];
    for (size_t l = 0; l < node.loops.size(); l++) {
      const Loop& loop = node.loops[l];
      if (node.target >= 0) tie(loop, nodes[node.target].loops[l], loop.extent);
      for (const Read& read : node.reads) {
        if (read.axes[l] >= 0) tie(loop, nodes[read.source].loops[read.axes[l]], read.units[l]);
      }
    }
  }

  std::vector<int> numbers(parent.size(), -1);
  for (const int id : heavy) {
    Node& node = nodes[id];
    for (int l = 0; l < std::ssize(node.loops); l++) {
      int& colour = node.loops[l].colour;
      if (colour < 0) continue;
      const int set = root(colour);
      if (numbers[set] < 0) {
        numbers[set] = static_cast<int>(colours.size());
        colours.push_back({units_for(units[set])});
      }
      colours[colour = numbers[set]].loops.emplace_back(id, l);
      for (Read& read : node.reads) {
        if (!divides(units[set], read.units[l])) read.axes[l] = -1;
      }
    }
  }
}

const Units* Analysis::units_for(const Dim& count) {
  const auto found = std::ranges::find(units_, count, &Units::count);
  return found != units_.end() ? &*found : &units_.emplace_back(count, typical_size(count));
}

std::vector<int> Analysis::colours_of(int id, int axis) const {
  const Node& node = nodes[id];
  if (axis >= node.rank) return {};
  std::vector<int> found = {node.loops[axis].colour};
  for (const Read& read : node.reads) {
    if (node.is_light && read.axes[axis] >= 0)
      found.push_back(nodes[read.source].loops[read.axes[axis]].colour);
  }
  std::erase(found, -1);
  return found;
}

}  // namespace snell::distributed
