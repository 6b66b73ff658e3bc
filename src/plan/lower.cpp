// From primitives to terms.
#include <algorithm>

#include "plan/region.hpp"

namespace snell {
namespace {

using namespace primitive;

DType working_type(DType type) { return is_float(type) && size_of(type) <= 2 ? DType::F32 : type; }
Term less(const Term& a, const Term& b) { return map(Op::LessThan, {a, b}); }

/// Writes the terms for one node.
class Lowering {
 public:
  Lowering(const GraphData& graph, const Regions& regions, const std::vector<Order>& orders, int id)
      : graph_(graph),
        regions_(regions),
        orders_(orders),
        node_(graph.nodes[id]),
        type_(working_type(node_.type)),
        axes_(make_axes(node_.shape)),
        tensors_{id} {}

  Region main(std::optional<OperandType> operands, bool is_centred) {
    // Number the axes in their order in memory.
    const Order& order = orders_[tensors_[0]];
    std::map<int, Expr> renamed;
    for (const int axis : order)
      renamed.emplace(axis, make_axis(static_cast<int>(renamed.size()), node_.shape[axis]));
    // A half may stay in f32 until it is stored, unless it is centred. An 8-bit float is rounded
    // after every operation.
    const Term result =
        is_centred || is_byte_float(node_.type) ? cast(type_, cast(node_.type, value())) : value();
    return finish(substitute(store(0, in_order(axes_, order), result), renamed), operands);
  }

  Region scatter(const Scatter& p) {
    const std::vector<Expr> axes = make_axes(operand(1).shape);
    const Term position = cast(DType::I64, read(1, axes));
    const Expr& extent = node_.shape[p.axis];
    Term in_range =
        map(Op::And, {less(index_term(-1), position), less(position, index_term(extent))});
    const Term update = read(2, axes);
    std::vector<Expr> index = axes;
    index[p.axis] = clamped(position, extent);
    return finish(store(0, index, update, in_range, p.op ? Write::Add : Write::Set, axes[p.axis],
                        fold_op(p.op.value_or(Op::Add))));
  }

 private:
  const Node& operand(int i) const { return graph_.nodes[node_.operands[i]]; }
  Op fold_op(Op op) const { return type_ == DType::Bool && op == Op::Add ? Op::Max : op; }

  Term read(int i, const std::vector<Expr>& index) {
    const DType type = operand(i).type;
    if (numel(operand(i).shape) == 0) return number(working_type(type), 0);
    auto found = std::find(tensors_.begin() + 1, tensors_.end(), node_.operands[i]);
    if (found == tensors_.end()) found = tensors_.insert(found, node_.operands[i]);
    return cast(working_type(type), load(static_cast<int>(found - tensors_.begin()), type,
                                         in_order(index, orders_[node_.operands[i]])));
  }

  Term lower_map(Op op) {
    std::vector<Term> x;
    const DType from = graph_.nodes[node_.operands.back()].type;
    const bool decides = !info(op).continuous && !(op == Op::Cast && is_float(node_.type));
    for (int i = 0; i < std::ssize(node_.operands); i++) {
      x.push_back(read(i, axes_));
      if (decides) x[i] = cast(x[i]->type, cast(from, x[i]));
    }
    if (op == Op::Cast) return cast(type_, x[0]);
    if (op == Op::Bitcast)
      return cast(type_, cast(node_.type, cast(from, x[0]), from == DType::Bool ? Op::Cast : op));
    const bool leaves_bool = op == Op::Add || op == Op::Div || op == Op::Mod ||
                             op == Op::ShiftLeft || op == Op::ShiftRight;
    if (from != DType::Bool || !leaves_bool) return map(op, std::move(x));
    return cast(DType::Bool, map(op, {cast(DType::U8, x[0]), cast(DType::U8, x[1])}));
  }

  Term lower_view(const View& view) {
    std::vector<Expr> index = view.index;
    Term inside;
    for (const Expr& guard : view.guards) {
      const Term holds = less(index_term(-1), index_term(guard));
      inside = inside ? map(Op::And, {inside, holds}) : holds;
    }
    if (!inside) return read(0, index);
    for (size_t axis = 0; axis < index.size(); axis++)
      index[axis] = max(min(index[axis], operand(0).shape[axis] - 1), 0);
    return map(Op::Select, {inside, read(0, index), literal(type_, view.fill)});
  }

  Term value() {
    return std::visit(
        Overloaded{
            [&](const Literal& p) { return literal(type_, p.value); },
            [&](const Iota& p) { return cast(type_, index_term(p.value)); },
            [&](const Map& p) { return lower_map(p.op); },
            [&](const View& p) { return lower_view(p); },
            [&](const Reduce& p) {
              const Expr axis = make_axis(static_cast<int>(axes_.size()), operand(0).shape[p.axis]);
              std::vector<Expr> index = axes_;
              index.insert(index.begin() + p.axis, axis);
              return fold(fold_op(p.op), axis, read(0, index));
            },
            [&](const Scan& p) { return scan(fold_op(p.op), axes_[p.axis], read(0, axes_)); },
            [&](const Gather& p) {
              std::vector<Expr> index = axes_;
              index[p.axis] = clamped(read(1, axes_), operand(0).shape[p.axis]);
              return read(0, index);
            },
            [&](const auto&) { return read(0, axes_); },
        },
        node_.primitive);
  }

  Region finish(const Term& result, std::optional<OperandType> operands = std::nullopt) {
    return make_region(group({result}), regions_.tensors, tensors_, operands).on(tensors_);
  }

  const GraphData& graph_;
  const Regions& regions_;
  const std::vector<Order>& orders_;
  const Node& node_;
  DType type_;
  std::vector<Expr> axes_;
  std::vector<int> tensors_;
};

bool uses_symbols(const Node& node) {
  std::vector<Expr> all = node.shape;
  if (const auto* iota = node.as<Iota>()) all.push_back(iota->value);
  if (const auto* view = node.as<View>()) {
    all.insert(all.end(), view->index.begin(), view->index.end());
    all.insert(all.end(), view->guards.begin(), view->guards.end());
  }
  return std::ranges::any_of(all, [](const Expr& e) { return !e.symbols().empty(); });
}

}  // namespace

Regions lower(const GraphData& graph, std::span<const int> innermost) {
  Regions regions;
  regions.pinned.resize(graph.nodes.size());
  for (const auto& [name, id] : graph.outputs) regions.pinned[id] = true;
  regions.replaced.resize(graph.nodes.size(), -1);
  for (const auto& [state, id] : graph.updates) {
    regions.pinned[id] = true;
    regions.replaced[id] = state;
  }
  for (size_t id = 0; id < graph.nodes.size(); id++) {
    if (graph.nodes[id].as<External>()) regions.pinned[id] = true;
  }
  const std::vector<bool> live = graph.live();
  std::vector<bool> fixed = regions.pinned;
  for (size_t id = 0; id < fixed.size(); id++)
    fixed[id] = fixed[id] || graph.nodes[id].as<Scatter>();
  const std::vector<std::optional<OperandType>> operands = operand_types(graph);
  const std::vector<bool> centred = centred_halves(graph);
  const std::vector<Order> orders = choose_orders(graph, fixed, innermost);
  for (int id = 0; id < std::ssize(graph.nodes); id++) {
    const Node& node = graph.nodes[id];
    const bool varies =
        node.as<Input>() || node.as<State>() || regions.pinned[id] || uses_symbols(node) ||
        std::ranges::any_of(node.operands, [&](int x) { return !regions.tensors[x].constant; });
    regions.tensors.push_back({node.type, in_order(node.shape, orders[id]), !varies});
    if (!live[id] || node.as<Input>() || node.as<State>() || node.as<Constant>() ||
        numel(node.shape) == 0)
      continue;
    regions.list[2 * id] = Lowering(graph, regions, orders, id).main(operands[id], centred[id]);
    if (node.as<Scatter>() && numel(graph.nodes[node.operands[1]].shape) != 0) {
      regions.list[2 * id + 1] = Lowering(graph, regions, orders, id).scatter(*node.as<Scatter>());
    }
  }
  for (int id = 0; id < std::ssize(graph.nodes); id++) {
    const Node& node = graph.nodes[id];
    regions.scattered.push_back(node.as<Scatter>());
    regions.is_state.push_back(node.as<State>());
    if (node.as<Scatter>()) regions.pinned[id] = true;
    // A tensor that may be empty is stored if it is read at a clamped index. That read is safe only
    // from a buffer, which always has room for one element.
    const bool clamps = node.as<Gather>() || (node.as<View>() && !node.as<View>()->guards.empty());
    if (clamps && numel(graph.nodes[node.operands[0]].shape).min() < 1)
      regions.pinned[node.operands[0]] = true;
  }
  mark_maximised(graph, live, regions);
  return regions;
}

}  // namespace snell
