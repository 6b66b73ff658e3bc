// Short ways to add one primitive, for arguments that an op has already checked.
#pragma once

#include "ops/checks.hpp"

namespace snell::ops {

/// The type in which composites work on `type`: f32 for the half-precision floats.
constexpr DType working_type(DType type) {
  return type == DType::F16 || type == DType::BF16 ? DType::F32 : type;
}
inline Tensor widen(const Tensor& x) { return to(x, working_type(x.dtype())); }

/// The narrower of i32 and i64 that holds every value up to `extent`, and its negative.
DType index_type(const Dim& extent);

/// `value` is an expression over the axes of `shape`.
Tensor iota(const Graph& graph, const Shape& shape, const Expr& value, DType type);
/// A number in the shape and type of `x`.
Tensor literal_like(const Tensor& x, double value);
/// The operands have one shape and one type, a Select's condition aside.
Tensor map(Op op, const std::vector<Tensor>& operands);
/// `index` holds an expression over the axes of `shape` for each axis of `x`.
Tensor view(const Tensor& x, const Shape& shape, std::vector<Expr> index);
Tensor broadcast(const Tensor& x, const Shape& shape);
/// `axes` is sorted.
Tensor reduce(Op op, const Tensor& x, const std::vector<int>& axes, bool keepdim);
/// Puts the sorted `axes` back, with size 1.
Tensor restore_axes(const Tensor& x, const std::vector<int>& axes);

}  // namespace snell::ops
