// Reductions and scans, and softmax, which is made of them.
#include "ops/primitives.hpp"

namespace snell {
using namespace ops;
namespace {

DType sum_type(const Tensor& x) { return is_float(x.dtype()) ? x.dtype() : DType::I64; }

Dim count_along(const Tensor& x, const std::vector<int>& axes) {
  Dim count = 1;
  for (const int axis : axes) count = count * x.size(axis);
  return count;
}

/// Turns the least value into the greatest, and is its own inverse.
Tensor reverse_order(const Tensor& x) { return is_float(x.dtype()) ? -x : ~x; }

std::vector<int> nonempty_axes(Name op, const Tensor& x, const AxisList& list) {
  const std::vector<int> axes = checked_axes(op, x, list);
  for (const int axis : axes) {
    if (!at_most(1, x.size(axis)))
      fail("{}: axis {} of {} may be empty", op, axis, to_string(x.shape()));
  }
  return axes;
}

Tensor first_greatest(Name op, const Tensor& x, std::optional<int> axis, bool keepdim) {
  const std::vector<int> axes = nonempty_axes(op, x, axis ? AxisList(*axis) : AxisList());
  if (axes.size() != 1) {
    const Tensor position = first_greatest(op, flatten(x), 0, false);
    return keepdim ? restore_axes(position, axes) : position;
  }
  const Dim extent = x.size(axes[0]);
  const DType type = index_type(extent);
  Tensor wins = x == reduce(Op::Max, x, axes, true);
  if (is_float(x.dtype())) wins = wins | isnan(x);
  // The earliest winner is the one with the greatest negated index.
  const Tensor rank = iota(x.graph(), x.shape(), -make_axis(axes[0], extent), type);
  const Tensor best = reduce(Op::Max, where(wins, rank, identity(Op::Max, type).bits), axes, false);
  const Tensor position = to(-best, DType::I64);
  return keepdim ? restore_axes(position, axes) : position;
}

Tensor scan(Name op, Op combiner, const Tensor& x, int axis, std::optional<DType> wanted) {
  const std::vector<int> axes = checked_axes(op, x, axis);
  const DType type = wanted.value_or(sum_type(x));
  if (type == DType::Bool) fail("{}: cannot accumulate {} in bools", op, describe(x));
  if (axes.empty()) return to(x, type);
  const Tensor terms = widen(to(x, type));
  return to(
      add_node(x.graph(), primitive::Scan{combiner, axes[0]}, terms.dtype(), x.shape(), {terms}),
      type);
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

}  // namespace

Tensor sum(const Tensor& x, const AxisList& axes, bool keepdim) {
  const Tensor terms = to(x, working_type(sum_type(x)));
  return to(reduce(Op::Add, terms, checked_axes("sum", x, axes), keepdim), sum_type(x));
}

Tensor mean(const Tensor& x, const AxisList& axes, bool keepdim) {
  require_float("mean", x);
  const std::vector<int> chosen = checked_axes("mean", x, axes);
  return to(reduce(Op::Add, widen(x), chosen, keepdim) / count_along(x, chosen), x.dtype());
}

Tensor var(const Tensor& x, const AxisList& axes, int correction, bool keepdim) {
  require_float("var", x);
  const std::vector<int> chosen = checked_axes("var", x, axes);
  const Tensor centred = widen(x) - mean(widen(x), axes, true);
  const Dim freedom = max(count_along(x, chosen) - correction, 0);
  return to(reduce(Op::Add, centred * centred, chosen, keepdim) / freedom, x.dtype());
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

Tensor any(const Tensor& x, const AxisList& axes, bool keepdim) {
  return reduce(Op::Max, to(x, DType::Bool), checked_axes("any", x, axes), keepdim);
}

Tensor all(const Tensor& x, const AxisList& axes, bool keepdim) {
  return ~reduce(Op::Max, logical_not(x), checked_axes("all", x, axes), keepdim);
}

Tensor cumsum(const Tensor& x, int axis, std::optional<DType> type) {
  return scan("cumsum", Op::Add, x, axis, type);
}

Tensor cumprod(const Tensor& x, int axis, std::optional<DType> type) {
  return scan("cumprod", Op::Mul, x, axis, type);
}

Tensor logsumexp(const Tensor& x, const AxisList& axes, bool keepdim) {
  const DType type = is_float(x.dtype()) ? x.dtype() : DType::F32;
  const Exponentials parts(to(x, working_type(type)), checked_axes("logsumexp", x, axes));
  // An infinite maximum is the answer, and has made the sum NaN.
  const Tensor infinite = abs(parts.greatest) == std::numeric_limits<double>::infinity();
  const Tensor result =
      to(where(infinite, parts.greatest, parts.greatest + log(parts.total)), type);
  return keepdim ? result : squeeze(result, axes);
}

Tensor softmax(const Tensor& x, int axis) {
  require_float("softmax", x);
  const Exponentials parts(widen(x), checked_axes("softmax", x, axis));
  return to(parts.terms / parts.total, x.dtype());
}

Tensor log_softmax(const Tensor& x, int axis) {
  require_float("log_softmax", x);
  const Exponentials parts(widen(x), checked_axes("log_softmax", x, axis));
  return to(parts.shifted - log(parts.total), x.dtype());
}

}  // namespace snell
