#include "plan/decisions.hpp"

#include <sstream>

#include "plan/region.hpp"

namespace snell {

void Decisions::offer(Hash name, int other, Stake stake) {
  if (other == option(name)) return;
  Stake& total = open[{name, other}];
  total.seconds += stake.seconds;
  total.bytes += stake.bytes;
}

bool Decisions::decide(Hash name, bool estimated, double seconds_at_stake) {
  const bool is_overruled = option(name) != Estimated;
  offer(name, is_overruled ? Estimated : Opposite, {seconds_at_stake});
  return estimated != is_overruled;
}

std::string Decisions::str() const {
  std::string text = fmt::format("plan {:d}", stores_all);
  for (const auto& [name, chosen] : overruled) text += fmt::format(" {:x} {:x}", name, chosen);
  return text;
}

Decisions Decisions::parse(const std::string& text) {
  Decisions decisions;
  std::istringstream words(text);
  std::string first;
  words >> first >> decisions.stores_all >> std::hex;
  Hash name = 0;
  for (int chosen = 0; words >> name >> chosen;) decisions.overruled[name] = chosen;
  return decisions;
}

std::vector<Hash> tensor_names(const GraphData& graph) {
  constexpr int depth = 3;
  std::vector<Hash> own;
  for (const Node& node : graph.nodes) {
    const auto* map = node.as<primitive::Map>();
    own.push_back(
        hash_of(node.primitive.index(), map ? map->op : Op::Add, node.type, hash(node.shape)));
  }
  std::vector<Hash> names = own;
  // A node's operands come before it, so each pass looks one step further back.
  for (int pass = 0; pass < depth; pass++) {
    for (size_t id = names.size(); id-- > 0;) {
      for (const int operand : graph.nodes[id].operands) names[id] = mix(names[id], names[operand]);
    }
  }
  const std::vector<bool> live = graph.live();
  for (size_t id = 0; id < names.size(); id++) {
    for (const int operand : graph.nodes[id].operands)
      names[operand] = live[id] ? mix(names[operand], own[id]) : names[operand];
  }
  return names;
}

namespace {

/// By node: whether it only rearranges, converts or multiplies tensors that are smaller than it.
std::vector<bool> expanding_nodes(const GraphData& graph) {
  std::vector<bool> expands;
  for (const Node& node : graph.nodes) {
    const auto is_expanded = [&](int x) {
      return expands[x] || graph.nodes[x].as<primitive::Literal>() ||
             typical(numel(graph.nodes[x].shape)) < typical(numel(node.shape));
    };
    const bool moves = node.as<primitive::View>() || node.as<primitive::Map>();
    expands.push_back(moves && std::ranges::all_of(node.operands, is_expanded));
  }
  return expands;
}

/// Storing such a node would only copy another, or write out a formula.
bool computes_nothing(const Node& node) {
  return node.as<primitive::View>() || node.as<primitive::Detach>() || node.operands.empty();
}

}  // namespace

Regions lower_and_fuse(const GraphData& graph, const CostModel& cost, Decisions& decisions) {
  using enum Decisions::Option;
  const std::vector<Hash> names = tensor_names(graph);
  std::vector<int> innermost;
  for (const Hash name : names) innermost.push_back(decisions.option(name) - Innermost);
  Regions regions = lower(graph, innermost);
  const std::vector<bool> expands = expanding_nodes(graph);
  for (int t = 0; t < std::ssize(names); t++) {
    const int option = decisions.option(names[t]);
    const bool is_default_stored = decisions.stores_all && !computes_nothing(graph.nodes[t]) &&
                                   !expands[t] && !regions.tensors[t].constant;
    if (option == Inlined) regions.inlined.insert(t);
    if (option == Estimated ? is_default_stored : option != Inlined) regions.kept.insert(t);
  }
  fuse(regions, cost);

  // By node: the estimate of the longest kernel that uses it, or computes it on the way.
  std::vector<double> users(names.size());
  const std::vector<bool> live = graph.live();
  for (auto t = static_cast<int>(names.size()); t-- > 0;) {
    const Node& node = graph.nodes[t];
    if (!live[t] || regions.tensors[t].constant) continue;
    const auto region = regions.list.find(2 * t);
    const bool is_stored = region != regions.list.end();
    const double own = is_stored ? cost(*region->second.kernel) : users[t];
    for (const int operand : node.operands) users[operand] = std::max(users[operand], own);
    if (regions.pinned[t] || node.operands.empty()) continue;
    if (!is_stored && !computes_nothing(node) && !expands[t])
      decisions.offer(names[t], Stored, {own, 2 * typical_bytes(regions.tensors[t])});
    if (!is_stored) continue;
    decisions.offer(names[t], Inlined, {own + users[t]});
    for (int axis = 0; axis < std::ssize(node.shape) && node.shape.size() > 1; axis++) {
      if (node.shape[axis] != 1)
        decisions.offer(names[t], Innermost + axis, {(own + users[t]) / 2});
    }
  }
  return regions;
}

}  // namespace snell
