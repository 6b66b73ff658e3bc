// Reductions, and softmax, which is made of them.
#include <cmath>

#include "ops/reals.hpp"

namespace snell {
using namespace ops;
namespace {

Tensor first_greatest(Name op, const Tensor& x, std::optional<int> axis, bool keepdim) {
  const std::vector<int> axes = nonempty_axes(op, x, axis ? AxisList(*axis) : AxisList());
  if (axes.size() != 1) {
    const Tensor position = first_greatest(op, flatten(x), 0, false);
    return keepdim ? restore_axes(position, axes) : position;
  }
  const Dim extent = x.size(axes[0]);
  const DType type = index_type(extent);
  if (size_of(x.dtype()) <= 4 && type == DType::I32) {
    // Pack each value and its index into one word, so that the value is read once and need not be
    // stored.
    const Tensor to_end =
        iota(x.graph(), x.shape(), extent - 1 - make_axis(axes[0], extent), DType::I64);
    const Tensor words = as_type(ordered_keys(x), DType::I64) << 32 | to_end;
    return extent - 1 - (reduce(Op::Max, words, axes, keepdim) & 0xffffffffU);
  }
  Tensor wins = x == reduce(Op::Max, x, axes, true);
  if (is_float(x.dtype())) wins = wins | isnan(x);
  // The earliest winner is the one with the greatest negated index.
  const Tensor rank = iota(x.graph(), x.shape(), -make_axis(axes[0], extent), type);
  const Tensor best = reduce(Op::Max, where(wins, rank, identity(Op::Max, type).bits), axes, false);
  const Tensor position = as_type(-best, DType::I64);
  return keepdim ? restore_axes(position, axes) : position;
}

/// The parts that softmax and its relatives share, with the reduced axes kept.
struct Exponentials {
  Exponentials(const Tensor& x, const std::vector<int>& axes)
      : greatest(detach(reduce(Op::Max, x, axes, true))),
        shifted(x - greatest),
        terms(exp(shifted)),
        total(reduce(Op::Add, terms, axes, true)) {}

  Tensor greatest, shifted, terms, total;
};

ValuesAndIndices picked(const Tensor& x, int axis, const Tensor& values, const Tensor& indices) {
  if (x.dim() == 0) return {values, indices};
  const Tensor places = values.dim() == x.dim() ? indices : unsqueeze(indices, axis);
  return {same_as(reshape(gather(x, axis, places), values.shape()), values), indices};
}

}  // namespace

Tensor sum(const Tensor& x, const AxisList& axes, bool keepdim) {
  const Tensor terms = as_type(x, working_type(sum_type(x)));
  return as_type(reduce(Op::Add, terms, checked_axes("sum", x, axes), keepdim), sum_type(x));
}

Tensor prod(const Tensor& x, const AxisList& axes, bool keepdim) {
  const std::vector<int> chosen = checked_axes("prod", x, axes);
  Tensor result = as_type(x, working_type(sum_type(x)));
  for (auto axis = chosen.rbegin(); axis != chosen.rend(); ++axis) {
    const Tensor prefixes = scan(Op::Mul, movedim(result, *axis, -1), result.dim() - 1);
    result = select(pad(prefixes, {1, 0}, 1), -1, -1);
  }
  return as_type(keepdim ? restore_axes(result, chosen) : result, sum_type(x));
}

Tensor mean(const Tensor& x, const AxisList& axes, bool keepdim) {
  require_float("mean", x);
  const std::vector<int> chosen = checked_axes("mean", x, axes);
  return as_type(reduce(Op::Add, widen(x), chosen, keepdim) / count_along(x, chosen), x.dtype());
}

Tensor vector_norm(const Tensor& x, double order, const AxisList& axes, bool keepdim) {
  constexpr Name op = "vector_norm";
  require_float(op, x);
  if (std::isinf(order)) {
    nonempty_axes(op, x, axes);
    return order > 0 ? amax(abs(x), axes, keepdim) : amin(abs(x), axes, keepdim);
  }
  const Tensor wide = widen(x);
  const Tensor terms =
      order == 0 ? as_type(wide != 0, wide.dtype()) : pow(order == 2 ? wide : abs(wide), order);
  const Tensor total = reduce(Op::Add, terms, checked_axes(op, x, axes), keepdim);
  return as_type(order > 1    ? root(total, 1 / order)
                 : order == 0 ? total
                              : pow(total, 1 / order),
                 x.dtype());
}

Tensor amax(const Tensor& x, const AxisList& axes, bool keepdim) {
  return reduce(Op::Max, x, nonempty_axes("amax", x, axes), keepdim);
}

Tensor amin(const Tensor& x, const AxisList& axes, bool keepdim) {
  return reverse_order(reduce(Op::Max, reverse_order(x), nonempty_axes("amin", x, axes), keepdim));
}

Tensor argmax(const Tensor& x, std::optional<int> axis, bool keepdim) {
  return first_greatest("argmax", x, axis, keepdim);
}

Tensor argmin(const Tensor& x, std::optional<int> axis, bool keepdim) {
  return first_greatest("argmin", reverse_order(x), axis, keepdim);
}

ValuesAndIndices max(const Tensor& x, int axis, bool keepdim) {
  const Tensor indices = first_greatest("max", x, axis, keepdim);
  return picked(x, axis, amax(x, axis, keepdim), indices);
}

ValuesAndIndices min(const Tensor& x, int axis, bool keepdim) {
  const Tensor indices = first_greatest("min", reverse_order(x), axis, keepdim);
  return picked(x, axis, amin(x, axis, keepdim), indices);
}

Tensor any(const Tensor& x, const AxisList& axes, bool keepdim) {
  return reduce(Op::Max, as_type(x, DType::Bool), checked_axes("any", x, axes), keepdim);
}

Tensor all(const Tensor& x, const AxisList& axes, bool keepdim) {
  return ~reduce(Op::Max, logical_not(x), checked_axes("all", x, axes), keepdim);
}

Tensor logsumexp(const Tensor& x, const AxisList& axes, bool keepdim) {
  const DType type = is_float(x.dtype()) ? x.dtype() : DType::F32;
  const Exponentials parts(as_type(x, working_type(type)), checked_axes("logsumexp", x, axes));
  // An infinite maximum is the answer, and has made the sum NaN.
  const Tensor infinite = isinf(parts.greatest);
  const Tensor result =
      as_type(where(infinite, parts.greatest, parts.greatest + log(parts.total)), type);
  return keepdim ? result : squeeze(result, axes);
}

Tensor softmax(const Tensor& x, int axis) {
  require_float("softmax", x);
  const Exponentials parts(widen(x), checked_axes("softmax", x, axis));
  return as_type(named("softmax", {widen(x)}, parts.terms / parts.total, axis), x.dtype());
}

Tensor log_softmax(const Tensor& x, int axis) {
  require_float("log_softmax", x);
  const Exponentials parts(widen(x), checked_axes("log_softmax", x, axis));
  return as_type(parts.shifted - log(parts.total), x.dtype());
}

}  // namespace snell
