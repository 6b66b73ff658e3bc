// Proving that a graph's index maps stay inside their operands, for given values of the symbols.
//
// An expression is evaluated on intervals, over a box of the result's elements. Where that is too
// coarse to decide, the box is cut in two.
#include <algorithm>
#include <set>

#include "graph/node.hpp"

namespace snell {
namespace {

/// The most boxes that are examined for one index.
constexpr int most_boxes = 2000;

struct Interval {
  int64_t low = 0, high = 0;
};
using Box = std::vector<Interval>;

Interval hull(std::initializer_list<__int128> values) {
  const auto [low, high] = std::minmax(values);
  if (low < -unbounded || high > unbounded) fail("a size or an index does not fit in 64 bits");
  return {static_cast<int64_t>(low), static_cast<int64_t>(high)};
}

Interval product(Interval a, Interval b) {
  const __int128 low = a.low, high = a.high;
  return hull({low * b.low, low * b.high, high * b.low, high * b.high});
}

Interval combined(Atom::Kind kind, Interval a, Interval b) {
  if (kind == Atom::Kind::Min) return {std::min(a.low, b.low), std::min(a.high, b.high)};
  if (kind == Atom::Kind::Max) return {std::max(a.low, b.low), std::max(a.high, b.high)};
  b = {std::max<int64_t>(b.low, 1), std::max<int64_t>(b.high, 1)};  // Divisors are at least 1.
  const Interval quotient = hull({floor_div(a.low, b.low), floor_div(a.low, b.high),
                                  floor_div(a.high, b.low), floor_div(a.high, b.high)});
  if (kind == Atom::Kind::Div) return quotient;
  if (b.low != b.high || quotient.low != quotient.high) return {0, b.high - 1};
  const __int128 whole = static_cast<__int128>(quotient.low) * b.low;
  return hull({a.low - whole, a.high - whole});
}

Interval range_of(const Expr& e, const Box& box, std::span<const int64_t> symbols) {
  __int128 low = offset_of(e), high = low;
  for (const Monomial& monomial : monomials(e)) {
    Interval term{monomial.coefficient, monomial.coefficient};
    for (const AtomPtr& atom : monomial.atoms) {
      term = product(term, atom->kind == Atom::Kind::Axis ? box[atom->id]
                           : atom->kind == Atom::Kind::Symbol
                               ? Interval{symbols[atom->id], symbols[atom->id]}
                               : combined(atom->kind, range_of(atom->a, box, symbols),
                                          range_of(atom->b, box, symbols)));
    }
    low += term.low;
    high += term.high;
  }
  return hull({low, high});
}

std::set<int> axes_in(std::span<const Expr> list) {
  std::set<int> axes;
  for (const Expr& e : list) {
    for_each_atom(e, [&](const AtomPtr& atom) {
      if (atom->kind == Atom::Kind::Axis) axes.insert(atom->id);
    });
  }
  return axes;
}

bool stays_within(const Expr& index, int64_t extent, const Box& whole,
                  std::span<const int64_t> symbols) {
  std::vector<Box> open = {whole};
  for (int boxes = 0; !open.empty(); boxes++) {
    Box box = std::move(open.back());
    open.pop_back();
    const auto [low, high] = range_of(index, box, symbols);
    if (low >= 0 && high < extent) continue;
    if (high < 0 || low >= extent || boxes >= most_boxes) return false;
    // Over a single element the interval is exact, so some axis is still wide.
    const int axis = std::ranges::max(axes_in({&index, 1}), {},
                                      [&](int id) { return box[id].high - box[id].low; });
    const int64_t middle = box[axis].low + (box[axis].high - box[axis].low) / 2;
    open.push_back(box);
    open.back()[axis].high = middle;
    box[axis].low = middle + 1;
    open.push_back(std::move(box));
  }
  return true;
}

}  // namespace

std::vector<Access> accesses_of(const GraphData& graph) {
  using namespace primitive;
  std::vector<Access> accesses;
  std::set<Hash> seen;
  const std::vector<bool> live = graph.live();
  for (size_t id = 0; id < graph.nodes.size(); id++) {
    if (!live[id]) continue;
    const Node& node = graph.nodes[id];
    const auto shape_of_operand = [&](int i) { return graph.nodes[node.operands[i]].shape; };
    Access access{node.shape};
    if (const auto* iota = node.as<Iota>()) access.index = {iota->value};
    if (const auto* view = node.as<View>()) {
      access.index = view->index;
      access.index.insert(access.index.end(), view->guards.begin(), view->guards.end());
      // With a guard, the index is clamped.
      if (view->guards.empty()) access.extents = shape_of_operand(0);
    }
    if (node.as<Gather>() || node.as<Scatter>()) {
      access = {shape_of_operand(1), make_axes(shape_of_operand(1)), shape_of_operand(0)};
      // The indices are clamped along their own axis.
      const int axis = node.as<Gather>() ? node.as<Gather>()->axis : node.as<Scatter>()->axis;
      access.index.erase(access.index.begin() + axis);
      access.extents.erase(access.extents.begin() + axis);
    }
    if (seen.insert(hash_of(hash(access.shape), hash(access.index), hash(access.extents))).second)
      accesses.push_back(std::move(access));
  }
  return accesses;
}

void Access::check(std::span<const int64_t> symbols) const {
  const std::vector<int64_t> sizes = evaluate(shape, symbols);
  Box box;
  Interval count{1, 1};
  for (const int64_t size : sizes) {
    box.push_back({0, std::max<int64_t>(size - 1, 0)});
    count = product(count, {1, std::max<int64_t>(size, 1)});
  }
  for (const Expr& e : index) range_of(e, box, symbols);
  // Loads are hoisted out of the loops that their address does not depend on, even empty ones. So a
  // load is skipped only if an axis of its own index is empty, or if the shape always is.
  const auto is_empty = [&](int axis) { return sizes[axis] == 0; };
  if (std::ranges::count(shape, Dim(0)) > 0 || std::ranges::any_of(axes_in(index), is_empty))
    return;
  // A load that is hoisted out of an empty loop may read element 0 of an empty axis: its value is
  // unused, and every buffer has room for one element.
  const int64_t least = std::ranges::count(sizes, 0) > 0 ? 1 : 0;
  for (size_t axis = 0; axis < extents.size(); axis++) {
    const int64_t extent = std::max(evaluate(extents[axis], symbols), least);
    if (!stays_within(index[axis], extent, box, symbols)) {
      fail("the graph's index {} over [{}] may lie outside an axis of {}",
           index[axis].str().substr(0, 200), join(sizes, ", "), extent);
    }
  }
}

}  // namespace snell
