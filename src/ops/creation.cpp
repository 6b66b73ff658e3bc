// Tensors made from nothing, and changes of type.
#include "ops/promotion.hpp"

namespace snell {
using namespace ops;

Tensor full(const Graph& graph, const Shape& shape, const TensorLike& value,
            std::optional<DType> type) {
  return filled("full", graph, shape, value, type.value_or(own_type(value)));
}

Tensor zeros(const Graph& graph, const Shape& shape, DType type) {
  return filled("zeros", graph, shape, 0, type);
}

Tensor ones(const Graph& graph, const Shape& shape, DType type) {
  return filled("ones", graph, shape, 1, type);
}

Tensor full_like(const Tensor& x, const TensorLike& value) {
  return filled("full_like", x.graph(), x.shape(), value, x.dtype());
}

Tensor zeros_like(const Tensor& x) { return literal_like(x, 0); }
Tensor ones_like(const Tensor& x) { return literal_like(x, 1); }

Tensor arange(const Graph& graph, const Dim& end, DType type) {
  return arange(graph, 0, end, 1, type);
}

Tensor arange(const Graph& graph, const Dim& start, const Dim& end, int64_t step, DType type) {
  const Dim span = step > 0 ? end - start : start - end;
  if (step == 0 || !at_most(0, span))
    fail("arange: cannot go from {} to {} in steps of {}", start.str(), end.str(), step);
  const Dim count = max(ceil_div(span, std::abs(step)), 0);
  return iota(graph, {count}, start + make_axis(0, count) * step, type);
}

Tensor linspace(const Graph& graph, double start, double end, const Dim& steps, DType type) {
  require_sizes("linspace", {steps});
  const Tensor at =
      arange(graph, steps, type == DType::F64 || !is_float(type) ? DType::F64 : DType::F32);
  const Dim last = max(steps - 1, 1);
  const Tensor step = full_like(at, end - start) / last;
  // Going from the nearer end makes both ends exact.
  return as_type(where(at * 2 < last, start + at * step, end - (last - at) * step), type);
}

Tensor eye(const Graph& graph, const Dim& rows, const Dim& columns, DType type) {
  const Shape shape = {rows, columns};
  require_sizes("eye", shape);
  return as_type(positions(graph, shape, 0) == positions(graph, shape, 1), type);
}

Tensor ops::as_type(const Tensor& x, DType type) {
  if (x.dtype() == type) return x;
  return add_node(x.graph(), primitive::Map{Op::Cast}, type, x.shape(), {x});
}

namespace {

/// The operands whose elements a node passes on unchanged, but perhaps for their sign or type.
std::span<const int> passed_on(const GraphData& graph, const Node& node) {
  using namespace primitive;
  const std::span<const int> all = node.operands;
  if (const auto* function = node.as<Map>()) {
    const auto* factor = graph.nodes[all[0]].as<Literal>();
    const bool negates = function->op == Op::Mul && factor && factor->value.real() == -1;
    if (function->op == Op::Select || negates) return all.subspan(1);
    return function->op == Op::Max || function->op == Op::Cast ? all : all.first(0);
  }
  const bool adds = (node.as<Reduce>() && node.as<Reduce>()->op != Op::Max) ||
                    (node.as<Scan>() && node.as<Scan>()->op != Op::Max);
  return adds ? all.first(0) : all;
}

/// Whether some of a half's elements are those that `to` has cast down, with no arithmetic since.
bool comes_from_written_cast(const GraphData& graph, int id) {
  std::set<int> seen;
  for (std::vector<int> pending = {id}; !pending.empty();) {
    const int next = pending.back();
    pending.pop_back();
    if (graph.written_casts.contains(next)) return true;
    for (const int operand : passed_on(graph, graph.nodes[next])) {
      if (is_float(graph.nodes[operand].type) && seen.insert(operand).second)
        pending.push_back(operand);
    }
  }
  return false;
}

}  // namespace

Tensor ops::as_written(const Tensor& x) {
  const Graph graph = x.graph();
  if (!is_half(x.dtype()) ||
      !comes_from_written_cast(GraphAccess::data(graph), GraphAccess::node(graph, x)))
    return x;
  // The round trip through bits forces the half to be rounded.
  return same_as(x, bitcast(bitcast(x, DType::I16), x.dtype()));
}

Tensor to(const Tensor& x, DType type) {
  if (x.dtype() == type) return x;
  const Tensor result = as_type(as_written(x), type);
  if (is_half(type))
    GraphAccess::data(x.graph()).written_casts.insert(GraphAccess::node(x.graph(), result));
  return result;
}

Tensor widen(const Tensor& x) { return as_type(x, working_type(x.dtype())); }

Tensor bitcast(const Tensor& x, DType type) {
  if (x.dtype() == type) return x;
  if (size_of(x.dtype()) != size_of(type) || type == DType::Bool)
    fail("bitcast: cannot read {} as {}", describe(x), name_of(type));
  return add_node(x.graph(), primitive::Map{Op::Bitcast}, type, x.shape(), {x});
}

Tensor detach(const Tensor& x) {
  return add_node(x.graph(), primitive::Detach{}, x.dtype(), x.shape(), {x});
}

}  // namespace snell
