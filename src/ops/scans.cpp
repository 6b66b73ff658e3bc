// Running sums, products and extremes.
#include "ops/primitives.hpp"

namespace snell {
using namespace ops;
namespace {

/// `x` moved `distance` places along `axis`, and cut or extended to `length`, with `fill`
/// elsewhere.
Tensor shifted(const Tensor& x, int axis, int64_t distance, const Dim& length, Scalar fill) {
  const Shape shape = splice(x.shape(), axis, axis + 1, {length});
  std::vector<Expr> index = make_axes(shape);
  index[axis] = index[axis] - distance;
  return guarded_view(x, shape, index, fill);
}

Tensor accumulate(Name op, Op combiner, const Tensor& x, int axis, std::optional<DType> wanted) {
  const std::vector<int> axes = checked_axes(op, x, axis);
  const DType type = wanted.value_or(sum_type(x));
  if (type == DType::Bool) fail("{}: cannot accumulate {} in bools", op, describe(x));
  return axes.empty() ? as_type(x, type)
                      : as_type(scan(combiner, widen(as_type(x, type)), axes[0]), type);
}

ValuesAndIndices running_greatest(Name op, const Tensor& x, int given_axis) {
  const std::vector<int> axes = checked_axes(op, x, given_axis);
  if (axes.empty()) return {x, zeros(x.graph(), {}, DType::I64)};
  const int axis = axes[0];
  const Tensor values = scan(Op::Max, x, axis);
  const Tensor records = where((x == values) | isnan(x), positions(x.graph(), x.shape(), axis), 0);
  return {values, as_type(scan(Op::Max, records, axis), DType::I64)};
}

}  // namespace

Tensor ops::scan(Op op, const Tensor& x, int axis) {
  return add_node(x.graph(), primitive::Scan{op, axis}, x.dtype(), x.shape(), {x});
}

Tensor ops::scan_by_doubling(const Tensor& x, int axis, const Combiner& combine,
                             const Tensor& keys) {
  constexpr int64_t longest = int64_t{1} << 40;
  const Dim length = x.size(axis);
  Tensor result = x;
  for (int64_t distance = 1; distance < std::min(length.max(), longest); distance *= 2) {
    const auto earlier = [&](const Tensor& y) { return shifted(y, axis, distance, length, {}); };
    Tensor joins = positions(x.graph(), (keys.defined() ? keys : x).shape(), axis) >= distance;
    if (keys.defined()) joins = joins & (earlier(keys) == keys);
    result = where(joins, combine(earlier(result), result), result);
  }
  return result;
}

Tensor cumsum(const Tensor& x, int axis, std::optional<DType> type) {
  return accumulate("cumsum", Op::Add, x, axis, type);
}

Tensor cumprod(const Tensor& x, int axis, std::optional<DType> type) {
  return accumulate("cumprod", Op::Mul, x, axis, type);
}

ValuesAndIndices cummax(const Tensor& x, int axis) { return running_greatest("cummax", x, axis); }

ValuesAndIndices cummin(const Tensor& x, int axis) {
  const auto [values, indices] = running_greatest("cummin", reverse_order(x), axis);
  return {reverse_order(values), indices};
}

Tensor logcumsumexp(const Tensor& x, int axis) {
  require_float("logcumsumexp", x);
  const std::vector<int> axes = checked_axes("logcumsumexp", x, axis);
  return axes.empty() ? x : as_type(scan_by_doubling(widen(x), axes[0], logaddexp), x.dtype());
}

}  // namespace snell
