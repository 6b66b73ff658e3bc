// Layout assignment: the order of each intermediate's axes in memory. A result takes its operands'
// order, so that a permutation moves no data, unless a later reshape would then need divisions.
#include <algorithm>
#include <numeric>

#include "plan/region.hpp"

namespace snell {
namespace {

using namespace primitive;

Order natural(size_t rank) {
  Order order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

class Orders {
 public:
  Orders(const GraphData& graph, const std::vector<bool>& fixed, std::span<const int> innermost)
      : graph_(graph), fixed_(fixed), innermost_(innermost), uses_(graph.nodes.size()) {
    for (const Node& node : graph.nodes) {
      for (const int operand : node.operands) uses_[operand]++;
      inherit(node);
    }
  }

  std::vector<Order> list;

 private:
  Expr offset(const View& view, int operand, const Order& order) const {
    return flatten(in_order(view.index, order), in_order(graph_.nodes[operand].shape, order));
  }

  int innermost(size_t id) const { return id < innermost_.size() ? innermost_[id] : -1; }

  static int divisions(const Expr& e) {
    int count = 0;
    for_each_atom(e, [&](const AtomPtr& atom) {
      count += atom->kind == Atom::Kind::Div || atom->kind == Atom::Kind::Mod;
    });
    return count;
  }

  void inherit(const Node& node) {
    const size_t id = list.size();
    Order order = natural(node.shape.size());
    bool whole =
        node.as<Input>() || node.as<Constant>() || node.as<State>() || !node.operands.empty();
    if (const auto* view = node.as<View>()) {
      const int x = node.operands[0];
      const Order plain = natural(list[x].size());
      if (divisions(offset(*view, x, plain)) < divisions(offset(*view, x, list[x]))) ask(x, plain);
      whole = follow_strides(node, offset(*view, x, list[x]), order) && whole_[x];
    } else if (node.as<Map>() || node.as<Scan>() || node.as<Detach>()) {
      const auto x = std::ranges::find_if(node.operands, [&](int t) { return whole_[t]; });
      whole = x != node.operands.end();
      if (whole) order = list[*x];
    } else if (const auto* reduce = node.as<Reduce>()) {
      order = list[node.operands[0]];
      std::erase(order, reduce->axis);
      for (int& axis : order) axis -= axis > reduce->axis;
    }
    std::ranges::stable_partition(order, [&](int axis) { return axis != innermost(id); });
    list.push_back(fixed_[id] ? natural(order.size()) : order);
    whole_.push_back(whole);
  }

  /// Sorts by stride the axes that change `offset`. Returns whether all of the axes change it.
  static bool follow_strides(const Node& node, const Expr& offset, Order& order) {
    std::vector<std::pair<int64_t, int>> moving;
    std::vector<int> places;
    bool all = true;
    for (const int axis : order) {
      if (node.shape[axis] == 1) continue;
      const auto at = [&](int64_t position) {
        return evaluate(offset, [&](const Atom& atom) {
          return atom.kind == Atom::Kind::Symbol ? offset_of(atom.a) : (atom.id == axis) * position;
        });
      };
      // If one step leaves the offset unchanged, try two: the index may be divided.
      const int64_t stride = std::abs(at(1) != at(0) ? at(1) - at(0) : at(2) - at(0));
      all &= mentions(offset, make_axis(axis, node.shape[axis]));
      if (stride == 0) continue;
      moving.emplace_back(-stride, axis);
      places.push_back(axis);
    }
    std::ranges::sort(moving);
    for (size_t i = 0; i < places.size(); i++) order[places[i]] = moving[i].second;
    return all;
  }

  /// Requests an order for node `id`, and passes the request back through permutations to the
  /// tensor that may be stored.
  void ask(int id, const Order& order) {
    const Node& node = graph_.nodes[id];
    const auto* view = node.as<View>();
    if (fixed_[id] || innermost(id) >= 0 || uses_[id] > 1 || node.operands.empty()) return;
    if (!view) {
      list[id] = order;
      if (node.as<Map>() && node.operands.size() == 1) ask(node.operands[0], order);
      return;
    }
    Order inner = natural(view->index.size());
    const auto place = [&](int axis) -> int64_t {
      const Atom* atom = as_atom(view->index[axis]);
      if (!atom || atom->kind != Atom::Kind::Axis) return -1;
      return std::ranges::find(order, atom->id) - order.begin();
    };
    if (std::ranges::any_of(
            inner, [&](int axis) { return place(axis) < 0 && !view->index[axis].constant(); }))
      return;
    std::ranges::stable_sort(inner, {}, place);
    ask(node.operands[0], inner);
    list[id] = natural(order.size());
    follow_strides(node, offset(*view, node.operands[0], list[node.operands[0]]), list[id]);
  }

  const GraphData& graph_;
  const std::vector<bool>& fixed_;
  std::span<const int> innermost_;
  std::vector<int> uses_;
  /// By node: whether all of its axes take their order from a tensor in memory.
  std::vector<bool> whole_;
};

}  // namespace

std::vector<Order> choose_orders(const GraphData& graph, const std::vector<bool>& fixed,
                                 std::span<const int> innermost) {
  return Orders(graph, fixed, innermost).list;
}

}  // namespace snell
