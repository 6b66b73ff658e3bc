#include "ops/moments.hpp"

#include <cmath>

#include "ops/reals.hpp"

namespace snell {
using namespace ops;
namespace {

/// The median of three elements, so that no one outlier is taken. None is at an edge, where padding
/// and first tokens differ from the rest.
Tensor typical_element(const Tensor& x, const std::vector<int>& axes) {
  const auto at = [&](int64_t sevenths) {
    Shape shape = x.shape();
    for (const int axis : axes) shape[axis] = 1;
    std::vector<Expr> index = make_axes(shape);
    for (const int axis : axes) index[axis] = x.size(axis) * sevenths / 7;
    return guarded_view(x, shape, index, {});
  };
  const Tensor a = at(2), b = at(4), c = at(5);
  return maximum(minimum(a, b), minimum(maximum(a, b), c));
}

/// A variance in the working type, with the reduced axes kept: `scaled` times `unit` squared.
struct Variance {
  Variance(Name op, const Tensor& x, const AxisList& given, double correction)
      : axes(checked_axes(op, x, given)) {
    require_float(op, x);
    const auto of = [&](const Tensor& elements) {
      const Tensor total = Moments(elements, axes).sum_of_squares;
      const Dim count = count_along(x, axes);
      if (correction == std::trunc(correction) && std::abs(correction) < 0x1p53)
        return total / max(count - static_cast<int64_t>(correction), 0);
      return total / relu(full_like(total, count) - correction);
    };
    plain = of(widen(x));
    unit = unit_of_elements(widen(x), axes);
    scaled = of(widen(x) * reciprocal(unit));
  }

  Tensor finish(const Tensor& result, DType type, bool keepdim) const {
    return as_type(keepdim || axes.empty() ? result : squeeze(result, axes), type);
  }

  std::vector<int> axes;
  Tensor plain;  ///< The same with no scaling, whose gradient is simpler.
  Tensor unit, scaled;
};

}  // namespace

Tensor ops::unit_of_elements(const Tensor& x, const std::vector<int>& axes) {
  const bool is_f64 = x.dtype() == DType::F64;
  const Tensor largest = reduce(Op::Max, magnitude(detach(x)), axes, true);
  const Tensor exponent = bitcast(largest, is_f64 ? DType::I64 : DType::I32) &
                          (is_f64 ? int64_t{0x7ff} << 52 : int64_t{0xff} << 23);
  const double limit = is_f64 ? 0x1p1022 : 0x1p126;
  return clamp(bitcast(exponent, x.dtype()), 1 / limit, limit);
}

Moments::Moments(const Tensor& x, const std::vector<int>& axes) {
  const Tensor pivot = typical_element(detach(x), axes);
  const Tensor shifted = x - pivot;
  const Tensor shifted_mean = reduce(Op::Add, shifted, axes, true) / count_along(x, axes);
  mean = pivot + shifted_mean;
  centred = shifted - shifted_mean;
  sum_of_squares = reduce(Op::Add, centred * centred, axes, true);
}

Tensor ops::unscaled_var(const Tensor& x, const AxisList& axes, double correction, bool keepdim) {
  const Variance parts("var", x, axes, correction);
  return parts.finish(parts.plain, x.dtype(), keepdim);
}

Tensor var(const Tensor& x, const AxisList& axes, double correction, bool keepdim) {
  const Variance parts("var", x, axes, correction);
  return parts.finish(same_as(parts.plain, parts.scaled * parts.unit * parts.unit), x.dtype(),
                      keepdim);
}

Tensor stddev(const Tensor& x, const AxisList& axes, double correction, bool keepdim) {
  const Variance parts("stddev", x, axes, correction);
  return parts.finish(root(parts.scaled, 0.5) * parts.unit, x.dtype(), keepdim);
}

}  // namespace snell
