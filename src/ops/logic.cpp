// Comparisons, logic, bits and masks.
#include <algorithm>

#include "ops/promotion.hpp"

namespace snell {
using namespace ops;
namespace {

/// The two sides of a comparison, in a common type. 8-bit floats are compared in f32, since a
/// number on the other side might not fit in 8 bits.
std::vector<Tensor> sides(Name op, const TensorLike& a, const TensorLike& b) {
  const Common common(op, {a, b});
  const DType type = is_byte_float(common.type) ? DType::F32 : common.type;
  return {common.as(a, type), common.as(b, type)};
}

std::vector<Tensor> swapped(const std::vector<Tensor>& pair) { return {pair[1], pair[0]}; }

/// a <= b, which for floats is not the opposite of b < a: both are false for a NaN.
Tensor no_greater(const std::vector<Tensor>& pair) {
  if (!is_float(pair[0].dtype())) return ~map(Op::LessThan, swapped(pair));
  return map(Op::LessThan, pair) | map(Op::Equal, pair);
}

Tensor bitwise(Name op, Op function, const TensorLike& a, const TensorLike& b) {
  const Common common(op, {a, b});
  const bool shifts = function == Op::ShiftLeft || function == Op::ShiftRight;
  if (is_float(common.type) || (shifts && common.type == DType::Bool))
    fail("{}: needs integers, not {}", op, describe(common(a)));
  return map(function, {common(a), common(b)});
}

/// Keeps the elements whose column less their row is below `limit`, or else above it.
Tensor triangle(Name op, const Tensor& x, const Dim& limit, bool below) {
  if (x.dim() < 2) fail("{}: needs two axes or more, not {}", op, to_string(x.shape()));
  const Shape shape = x.shape();
  const std::vector<Expr> axes = make_axes(shape);
  const Expr edge = axes.end()[-2] + limit;
  const DType type = index_type(std::max({x.size(-1).max(), edge.max(), -edge.min()}));
  const Tensor column = iota(x.graph(), shape, axes.back(), type);
  const Tensor bound = iota(x.graph(), shape, edge, type);
  return map(Op::Select, {below ? column < bound : bound < column, x, zeros_like(x)});
}

}  // namespace

Tensor operator==(const TensorLike& a, const TensorLike& b) {
  return map(Op::Equal, sides("eq", a, b));
}

Tensor operator!=(const TensorLike& a, const TensorLike& b) {
  return ~map(Op::Equal, sides("ne", a, b));
}

Tensor operator<(const TensorLike& a, const TensorLike& b) {
  return map(Op::LessThan, sides("lt", a, b));
}

Tensor operator>(const TensorLike& a, const TensorLike& b) {
  return map(Op::LessThan, swapped(sides("gt", a, b)));
}

Tensor operator<=(const TensorLike& a, const TensorLike& b) {
  return no_greater(sides("le", a, b));
}

Tensor operator>=(const TensorLike& a, const TensorLike& b) {
  return no_greater(swapped(sides("ge", a, b)));
}

Tensor isnan(const Tensor& x) { return x != x; }
Tensor isinf(const Tensor& x) { return abs(x) == infinity; }
Tensor isfinite(const Tensor& x) { return abs(x) < infinity; }

Tensor logical_and(const Tensor& a, const Tensor& b) {
  return bitwise("logical_and", Op::And, as_type(a, DType::Bool), as_type(b, DType::Bool));
}

Tensor logical_or(const Tensor& a, const Tensor& b) {
  return bitwise("logical_or", Op::Or, as_type(a, DType::Bool), as_type(b, DType::Bool));
}

Tensor logical_xor(const Tensor& a, const Tensor& b) {
  return bitwise("logical_xor", Op::Xor, as_type(a, DType::Bool), as_type(b, DType::Bool));
}

Tensor logical_not(const Tensor& x) { return ~as_type(x, DType::Bool); }

Tensor operator&(const TensorLike& a, const TensorLike& b) {
  return bitwise("bitwise_and", Op::And, a, b);
}

Tensor operator|(const TensorLike& a, const TensorLike& b) {
  return bitwise("bitwise_or", Op::Or, a, b);
}

Tensor operator^(const TensorLike& a, const TensorLike& b) {
  return bitwise("bitwise_xor", Op::Xor, a, b);
}

Tensor operator~(const Tensor& x) {
  return bitwise("bitwise_not", Op::Xor, x, literal_like(x, -1));
}

Tensor operator<<(const TensorLike& a, const TensorLike& b) {
  return bitwise("bitwise_left_shift", Op::ShiftLeft, a, b);
}

Tensor operator>>(const TensorLike& a, const TensorLike& b) {
  return bitwise("bitwise_right_shift", Op::ShiftRight, a, b);
}

Tensor where(const Tensor& condition, const TensorLike& a, const TensorLike& b) {
  require_bool("where", "condition", condition);
  // A bool never decides a promotion, so the condition adds only its shape.
  const Common common("where", {condition, a, b});
  return map(Op::Select, {common.as(condition, DType::Bool), common(a), common(b)});
}

Tensor masked_fill(const Tensor& x, const Tensor& mask, const TensorLike& value) {
  require_bool("masked_fill", "mask", mask);
  const Common common("masked_fill", {x, mask});
  const Tensor fill = filled("masked_fill", common.graph, common.shape, value, x.dtype());
  return map(Op::Select, {common.as(mask, DType::Bool), fill, common(x)});
}

Tensor tril(const Tensor& x, const Dim& diagonal) {
  return triangle("tril", x, diagonal + 1, true);
}

Tensor triu(const Tensor& x, const Dim& diagonal) {
  return triangle("triu", x, diagonal - 1, false);
}

}  // namespace snell
