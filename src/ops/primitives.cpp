#include "ops/primitives.hpp"

#include <algorithm>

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

Tensor positions(const Graph& graph, const Shape& shape, int axis) {
  return iota(graph, shape, make_axis(axis, shape[axis]), index_type(shape[axis]));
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

Tensor guarded_view(const Tensor& x, const Shape& shape, std::vector<Expr> index, Scalar fill,
                    std::vector<Expr> guards) {
  if (numel(x.shape()) == 0) return add_node(x.graph(), primitive::Literal{fill}, x.dtype(), shape);
  for (int axis = 0; axis < x.dim(); axis++)
    guards.insert(guards.end(), {index[axis], x.size(axis) - 1 - index[axis]});
  std::erase_if(guards, [](const Expr& guard) { return at_most(0, guard); });
  if (guards.empty()) return view(x, shape, std::move(index));
  return add_node(x.graph(), primitive::View{std::move(index), std::move(guards), fill}, x.dtype(),
                  shape, {x});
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

Dim count_along(const Tensor& x, const std::vector<int>& axes) {
  Dim count = 1;
  for (const int axis : axes) count = count * x.size(axis);
  return count;
}

Tensor reduce(Op op, const Tensor& x, const std::vector<int>& axes, bool keepdim) {
  // A large reduction reduces its last axis separately, so that a matrix product inside it keeps a
  // free axis.
  constexpr int64_t large = 1 << 16;
  const Dim count = count_along(x, axes);
  Tensor result = x;
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    const int last = *axis;
    const bool alone = axis == axes.rbegin() && typical(count) > large;
    while (!alone && axis + 1 != axes.rend() && axis[1] == *axis - 1) ++axis;
    const Tensor terms = *axis == last ? result : flatten(result, *axis, last);
    result = add_node(x.graph(), primitive::Reduce{op, *axis}, x.dtype(),
                      splice(terms.shape(), *axis, *axis + 1, {}), {terms});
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

Tensor clamp_index(const Tensor& index, const Dim& extent) {
  const bool narrow = size_of(index.dtype()) <= 4 && index_type(extent) == DType::I32;
  const Tensor raised =
      as_type(is_signed(index.dtype()) ? relu(index) : index, narrow ? DType::U32 : DType::U64);
  return minimum(raised, extent - 1);
}

Tensor take(const Tensor& x, int axis, const Tensor& index) {
  if (index.dim() == 0) return select(take(x, axis, unsqueeze(index, 0)), axis, 0);
  const int end = axis + index.dim();
  const Shape shape = splice(x.shape(), axis, axis + 1, index.shape());
  const Shape repeated = splice(shape, axis, axis + 1, {x.size(axis)});
  const std::vector<Expr> axes = make_axes(shape);
  const Tensor result = add_node(x.graph(), primitive::Gather{axis}, x.dtype(), shape,
                                 {view(x, repeated, splice(make_axes(repeated), axis + 1, end, {})),
                                  view(index, shape, {axes.begin() + axis, axes.begin() + end})});
  return index.dim() == 1 ? result : same_as(reshape(take(x, axis, flatten(index)), shape), result);
}

Shape splice(const Shape& shape, size_t begin, size_t end, const Shape& middle) {
  Shape result(shape.begin(), shape.begin() + static_cast<int>(begin));
  result.insert(result.end(), middle.begin(), middle.end());
  result.insert(result.end(), shape.begin() + static_cast<int>(end), shape.end());
  return result;
}

}  // namespace snell::ops
