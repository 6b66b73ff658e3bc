// Which numerical changes the graph permits: rounding the operands of a contraction, and computing
// a value twice.
#include <algorithm>
#include <bitset>

#include "plan/region.hpp"

namespace snell {
namespace {

using namespace primitive;
using AxisSet = std::bitset<max_rank>;

bool is_op(const Node& node, Op op) { return node.as<Map>() && node.as<Map>()->op == op; }

/// The node whose values this one only rearranges or widens.
int source_of(const GraphData& graph, int id) {
  const Node& node = graph.nodes[id];
  const bool widens =
      is_op(node, Op::Cast) &&
      size_of(node.type) > std::max<size_t>(size_of(graph.nodes[node.operands[0]].type),
                                            is_float(node.type) ? 2 : 0);
  return node.as<View>() || node.as<Detach>() || widens ? source_of(graph, node.operands[0]) : id;
}

/// By node: the axes along which it is broadcast.
std::vector<AxisSet> repeating_axes(const GraphData& graph) {
  std::vector<AxisSet> repeats;
  for (const Node& node : graph.nodes) {
    AxisSet set;
    for (int axis = 0; axis < std::ssize(node.shape); axis++) {
      const Expr own = make_axis(axis, node.shape[axis]);
      if (own.constant()) continue;
      const auto has = [&](const Expr& e) { return mentions(e, own); };
      if (const auto* view = node.as<View>()) {
        set[axis] = std::ranges::none_of(view->guards, has);
        for (size_t i = 0; i < view->index.size(); i++)
          set[axis] = set[axis] && (repeats[node.operands[0]][i] || !has(view->index[i]));
      } else if (node.as<Iota>()) {
        set[axis] = !has(node.as<Iota>()->value);
      } else if (node.as<Map>() || node.as<Detach>() || node.as<Literal>()) {
        set[axis] = std::ranges::all_of(node.operands, [&](int x) { return repeats[x][axis]; });
      }
    }
    repeats.push_back(set);
  }
  return repeats;
}

std::optional<DType> operand_type(const GraphData& graph, const std::vector<AxisSet>& repeats,
                                  const Node& sum) {
  constexpr size_t most_factors = 64;
  const int depth = sum.as<Reduce>()->axis;
  const Node& terms = graph.nodes[source_of(graph, sum.operands[0])];
  std::vector<int> factors = {sum.operands[0]};
  std::vector<DType> operands;
  for (size_t i = 0; i < std::min(factors.size(), most_factors); i++) {
    const int id = factors[i];
    const Node& node = graph.nodes[id];
    const Node& source = graph.nodes[source_of(graph, id)];
    // Skip factors that are constant along the summed axis. `depth` names that axis only in nodes
    // of the same shape: behind a view, the axes are numbered differently.
    if (repeats[id][depth] && node.shape == graph.nodes[sum.operands[0]].shape) continue;
    if (repeats[id].any() || numel(source.shape) != numel(terms.shape)) {
      if (numel(source.shape) != 1) operands.push_back(source.type);
    } else if (is_op(source, Op::Mul) || is_op(source, Op::Div) || is_op(source, Op::Cast) ||
               is_op(source, Op::Select)) {
      factors.insert(factors.end(), source.operands.begin() + is_op(source, Op::Select),
                     source.operands.end());
    }
  }
  if (operands.size() < 2) return std::nullopt;
  // Both f16 and bf16 hold any 8-bit float exactly.
  const DType widest = std::ranges::max(operands);
  std::ranges::replace_if(operands, is_byte_float, is_byte_float(widest) ? DType::BF16 : widest);
  const DType type = operands[0];
  const bool alike = std::ranges::count(operands, type) == std::ssize(operands) && is_float(type);
  return alike && (operands.size() == 2 || terms.type == type) ? type : DType::F32;
}

bool is_float_sum(const Node& node) {
  return node.as<Reduce>() && node.as<Reduce>()->op == Op::Add && is_float(node.type);
}

/// The values that both sides of a comparison are computed from, looking no further back than a
/// float sum. A value is left out if both sides take the very same element of it. What remains is
/// compared with its own maximum, neighbour or copy.
std::vector<int> compared_with_themselves(const GraphData& graph, const Node& comparison) {
  constexpr int left = 1, right = 2, moved = 4;
  std::map<int, int> reached;
  reached[comparison.operands[0]] |= left;
  reached[comparison.operands[1]] |= right;
  std::vector<int> found;
  for (int sides = left | right; !reached.empty() && (sides & left) != 0 && (sides & right) != 0;) {
    const auto [id, how] = *reached.rbegin();
    reached.erase(id);
    const Node& node = graph.nodes[id];
    if (how == (left | right | moved)) found.push_back(id);
    if ((how & (left | right)) != (left | right) && !is_float_sum(node)) {
      for (const int operand : node.operands)
        reached[operand] |= how | (node.as<Map>() || node.as<Detach>() ? 0 : moved);
    }
    sides = 0;
    for (const auto& entry : reached) sides |= entry.second;
  }
  return found;
}

/// A value that is compared with itself must have the same bits on both sides, and a sum that is
/// computed twice may not. So the sums that it is computed from are pinned: they must be stored.
void pin_compared_sums(const GraphData& graph, const std::vector<bool>& live, Regions& regions) {
  std::vector<bool> compared(live.size());
  for (size_t id = live.size(); id-- > 0;) {
    const Node& node = graph.nodes[id];
    if (live[id] && (is_op(node, Op::Equal) || is_op(node, Op::LessThan))) {
      for (const int value : compared_with_themselves(graph, node)) compared[value] = true;
    }
    if (!compared[id] || regions.pinned[id]) continue;
    if (is_float_sum(node)) {
      regions.pinned[id] = true;
    } else {
      for (const int operand : node.operands) compared[operand] = true;
    }
  }
}

/// Take y = s · x, where s is a sum. If y is both summed and used again, as in y − Σ y, the two
/// uses may cancel exactly, but only if s has the same bits in both. So s is stored, provided that
/// x is an input of the same size: then storing it costs no more memory than that input does.
void pin_centred_sums(const GraphData& graph, const std::vector<bool>& live, Regions& regions) {
  const auto source = [&](int id) {
    const Expr count = numel(graph.nodes[id].shape);
    while (graph.nodes[id].as<View>() &&
           numel(graph.nodes[graph.nodes[id].operands[0]].shape) == count)
      id = graph.nodes[id].operands[0];
    return id;
  };
  std::vector<int> users(live.size());
  for (size_t id = 0; id < live.size(); id++) {
    for (const int operand : graph.nodes[id].operands) users[operand] += live[id] ? 1 : 0;
  }
  for (size_t id = 0; id < live.size(); id++) {
    if (!live[id] || !is_float_sum(graph.nodes[id])) continue;
    const int terms = graph.nodes[id].operands[0];
    if (users[terms] < 2 || !is_op(graph.nodes[terms], Op::Mul)) continue;
    for (const int side : {0, 1}) {
      const std::vector<int>& factors = graph.nodes[terms].operands;
      const int sum = source(factors[side]);
      if (is_float_sum(graph.nodes[sum]) && graph.nodes[source(factors[1 - side])].as<Input>())
        regions.pinned[sum] = true;
    }
  }
}

}  // namespace

std::optional<OperandType> stricter(std::optional<OperandType> a, std::optional<OperandType> b) {
  if (!a || !b || a == b) return a ? a : b;
  return OperandType{DType::F32,
                     a->tf32 == false || b->tf32 == false ? std::optional(false) : std::nullopt};
}

std::vector<std::optional<OperandType>> operand_types(const GraphData& graph) {
  const std::vector<AxisSet> repeats = repeating_axes(graph);
  std::vector<std::optional<OperandType>> types(graph.nodes.size());
  for (size_t id = 0; id < types.size(); id++) {
    const auto* sum = graph.nodes[id].as<Reduce>();
    if (!sum || sum->op != Op::Add) continue;
    if (const auto type = operand_type(graph, repeats, graph.nodes[id]))
      types[id] = {*type, type == DType::F32 ? sum->tf32 : std::nullopt};
  }
  return types;
}

std::vector<bool> centred_halves(const GraphData& graph) {
  const auto varies = [&](int id) {
    const Node& source = graph.nodes[source_of(graph, id)];
    return !source.as<Literal>() && !source.as<Iota>();
  };
  const auto is_half = [&](int id) {
    return is_float(graph.nodes[id].type) && size_of(graph.nodes[id].type) == 2;
  };
  const auto is_rounded_reduction = [&](int id, int elements) {
    bool is_rounded = false, is_reduced = false;
    while (id > elements && std::ranges::count_if(graph.nodes[id].operands, varies) == 1) {
      is_rounded |= is_half(id);
      is_reduced |= is_rounded && graph.nodes[id].as<Reduce>();
      id = *std::ranges::find_if(graph.nodes[id].operands, varies);
    }
    return is_reduced && id == elements;
  };
  std::vector<bool> centred(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    if (!is_op(node, Op::Add)) continue;
    for (const int side : {0, 1}) {
      const int elements = source_of(graph, node.operands[side]);
      if (is_half(elements) && is_rounded_reduction(node.operands[1 - side], elements))
        centred[elements] = true;
    }
  }
  return centred;
}

void mark_maximised(const GraphData& graph, const std::vector<bool>& live, Regions& regions) {
  pin_compared_sums(graph, live, regions);
  pin_centred_sums(graph, live, regions);
  std::vector<bool>& maximised = regions.maximised;
  maximised.resize(graph.nodes.size());
  for (size_t id = 0; id < live.size(); id++) {
    const Node& node = graph.nodes[id];
    if (live[id] && is_float(node.type) && node.as<Reduce>() && node.as<Reduce>()->op == Op::Max)
      maximised[source_of(graph, node.operands[0])] = true;
  }
  for (size_t id = 0; id < live.size(); id++) {
    const Node& node = graph.nodes[id];
    if (!live[id] || (!is_op(node, Op::Equal) && !is_op(node, Op::LessThan))) continue;
    const auto is_literal = [&](int x) { return graph.nodes[source_of(graph, x)].as<Literal>(); };
    if (node.operands[0] == node.operands[1] || std::ranges::any_of(node.operands, is_literal))
      continue;
    for (const int operand : node.operands) {
      if (const int source = source_of(graph, operand); maximised[source])
        regions.pinned[source] = true;
    }
  }
  for (size_t id = live.size(); id-- > 0;) {
    const Node& node = graph.nodes[id];
    if (!maximised[id] || !(node.as<Map>() || node.as<View>())) continue;
    for (const int operand : node.operands)
      maximised[operand] =
          maximised[operand] || numel(graph.nodes[operand].shape) == numel(node.shape);
  }
}

}  // namespace snell
