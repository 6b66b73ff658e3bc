// Short ways to add one primitive, for arguments that an op has already checked.
#pragma once

#include "ops/checks.hpp"
#include "snell/origin.hpp"

namespace snell::ops {

inline constexpr double infinity = std::numeric_limits<double>::infinity();

constexpr bool is_half(DType type) { return type == DType::F16 || type == DType::BF16; }

/// The type in which composites work on `type`: f32 for the half-precision floats.
constexpr DType working_type(DType type) {
  return is_half(type) || is_byte_float(type) ? DType::F32 : type;
}
/// A cast inside an op's implementation. Unlike a user's `to`, it never forces a half to be
/// rounded.
Tensor as_type(const Tensor& x, DType type);
/// `x`, but sure to be rounded if it is a half that the caller has made with `to`.
Tensor as_written(const Tensor& x);

/// The type of a sum or a product of the elements.
inline DType sum_type(const Tensor& x) { return is_float(x.dtype()) ? x.dtype() : DType::I64; }

/// The narrower of i32 and i64 that holds every value up to `extent`, and its negative.
DType index_type(const Dim& extent);

/// `value` is an expression over the axes of `shape`.
Tensor iota(const Graph& graph, const Shape& shape, const Expr& value, DType type);
/// Each element's own index along `axis`.
Tensor positions(const Graph& graph, const Shape& shape, int axis);
/// A number in the shape and type of `x`.
Tensor literal_like(const Tensor& x, double value);
/// The operands have one shape and one type, a Select's condition aside.
Tensor map(Op op, const std::vector<Tensor>& operands);
/// `index` holds an expression over the axes of `shape` for each axis of `x`.
Tensor view(const Tensor& x, const Shape& shape, std::vector<Expr> index);
/// The transpose of a view of a `source`: each place gets the sum of the values where it is read.
Tensor sum_into(const Shape& source, const primitive::View& map, const Tensor& values);
/// The same, but `fill` where the index is outside `x`, or one of `guards` is negative.
Tensor guarded_view(const Tensor& x, const Shape& shape, std::vector<Expr> index, Scalar fill,
                    std::vector<Expr> guards = {});
Tensor broadcast(const Tensor& x, const Shape& shape);
Dim count_along(const Tensor& x, const std::vector<int>& axes);
/// `axes` is sorted. Adjacent ones make one fold, unless it would be large.
Tensor reduce(Op op, const Tensor& x, const std::vector<int>& axes, bool keepdim);
/// Puts the sorted `axes` back, with size 1.
Tensor restore_axes(const Tensor& x, const std::vector<int>& axes);

/// Returns `result`, and records the op and operands that `named_op_of` reports for it, in place of
/// any earlier ones.
Tensor named(Name op, const std::vector<Tensor>& operands, const Tensor& result, int axis = 0);

/// Every prefix of an Add, Mul or Max.
Tensor scan(Op op, const Tensor& x, int axis);
using Combiner = std::function<Tensor(const Tensor&, const Tensor&)>;
/// Every prefix of any associative function, in n log n. If `keys` is defined, each run of equal
/// keys starts anew; a key must make only one run.
Tensor scan_by_doubling(const Tensor& x, int axis, const Combiner& combine,
                        const Tensor& keys = {});
/// A scatter with any associative function and no serial loop, in n log² n. `index` broadcasts to
/// `source`, which is no larger than `x` along the other axes.
Tensor scatter_by_sorting(const Tensor& x, int axis, const Tensor& index, const Tensor& source,
                          const Combiner& combine, bool include_self);

/// Turns the least value into the greatest, and is its own inverse. A NaN stays one.
inline Tensor reverse_order(const Tensor& x) { return is_float(x.dtype()) ? -x : ~x; }
/// Signed integers of 32 or 64 bits in the order of `x`, with zeros equal and NaNs last.
Tensor ordered_keys(const Tensor& x);
/// The nearest index into an axis of `extent`, in the form that a run need not check.
Tensor clamp_index(const Tensor& index, const Dim& extent);
/// The slices of `x` along `axis` that `index` names, whose axes take the place of that one.
Tensor take(const Tensor& x, int axis, const Tensor& index);
/// Puts `middle` in place of the entries from `begin` up to `end`.
Shape splice(const Shape& shape, size_t begin, size_t end, const Shape& middle);

}  // namespace snell::ops
