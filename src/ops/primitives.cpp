#include "ops/primitives.hpp"

namespace snell::ops {

DType index_type(const Dim& extent) {
  return extent.max() <= std::numeric_limits<int32_t>::max() ? DType::I32 : DType::I64;
}

Tensor iota(const Graph& graph, const Shape& shape, const Expr& value, DType type) {
  if (!value.constant()) return add_node(graph, primitive::Iota{value}, type, shape);
  const Scalar number[] = {{*value.constant()}};
  return add_node(graph, primitive::Literal{apply(Op::Cast, type, DType::I64, number)}, type,
                  shape);
}

Tensor literal_like(const Tensor& x, double value) {
  return add_node(x.graph(), primitive::Literal{make_scalar(x.dtype(), value)}, x.dtype(),
                  x.shape());
}

Tensor map(Op op, const std::vector<Tensor>& operands) {
  const Tensor& last = operands.back();
  const DType type = op == Op::LessThan || op == Op::Equal ? DType::Bool : last.dtype();
  return add_node(last.graph(), primitive::Map{op}, type, last.shape(), operands);
}

Tensor view(const Tensor& x, const Shape& shape, std::vector<Expr> index) {
  if (shape == x.shape() && index == make_axes(shape)) return x;
  return add_node(x.graph(), primitive::View{std::move(index), {}, {}}, x.dtype(), shape, {x});
}

Tensor broadcast(const Tensor& x, const Shape& shape) {
  if (x.shape() == shape) return x;
  const std::vector<Expr> axes = make_axes(shape);
  std::vector<Expr> index(axes.end() - x.dim(), axes.end());
  for (int axis = 0; axis < x.dim(); axis++) {
    if (x.size(axis) == 1) index[axis] = 0;
  }
  return view(x, shape, std::move(index));
}

Tensor reduce(Op op, const Tensor& x, const std::vector<int>& axes, bool keepdim) {
  Tensor result = x;
  Shape shape = x.shape();
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    shape.erase(shape.begin() + *axis);
    result = add_node(x.graph(), primitive::Reduce{op, *axis}, x.dtype(), shape, {result});
  }
  return keepdim ? restore_axes(result, axes) : result;
}

Tensor restore_axes(const Tensor& x, const std::vector<int>& axes) {
  Shape shape = x.shape();
  for (const int axis : axes) shape.insert(shape.begin() + axis, 1);
  std::vector<Expr> index = make_axes(shape);
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) index.erase(index.begin() + *axis);
  return view(x, shape, std::move(index));
}

}  // namespace snell::ops
