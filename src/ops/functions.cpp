// The elementary functions. Where the plain formula would cancel or overflow, another takes over.
#include <cmath>
#include <numbers>

#include "ops/reals.hpp"

namespace snell {
using namespace ops;
using std::numbers::ln2, std::numbers::log2e, std::numbers::pi;
namespace {

/// Above this, x² + 1 rounds to x², even in f64.
constexpr double huge = 0x1p28;

Tensor instruction(const Tensor& x, Op op) {
  return on_reals(x, [op](const Tensor& real) { return map(op, {real}); });
}

/// exp(size) / 2, which is finite a little longer than exp(size).
Tensor half_exp(const Tensor& size) { return exp2(size * log2e - 1); }

/// For 0 <= t <= 1.
Tensor small_atan(const Tensor& t) {
  return t * approximate(t * t, 0, 1, {10, 22},
                         [](long double z) { return std::atan(std::sqrt(z)) / std::sqrt(z); });
}

/// sqrt(1 - x²)
Tensor other_side(const Tensor& x) { return sqrt((1 - x) * (1 + x)); }

}  // namespace

Tensor exp2(const Tensor& x) { return instruction(x, Op::Exp2); }
Tensor log2(const Tensor& x) { return instruction(x, Op::Log2); }
Tensor sin(const Tensor& x) { return instruction(x, Op::Sin); }
Tensor cos(const Tensor& x) { return instruction(x, Op::Cos); }
Tensor tanh(const Tensor& x) { return instruction(x, Op::Tanh); }
Tensor sqrt(const Tensor& x) { return instruction(x, Op::Sqrt); }
Tensor rsqrt(const Tensor& x) { return instruction(x, Op::Rsqrt); }
Tensor reciprocal(const Tensor& x) { return instruction(x, Op::Recip); }

Tensor exp(const Tensor& x) {
  return on_reals(x, [](const Tensor& real) { return exp2(real * log2e); });
}

Tensor expm1(const Tensor& x) {
  return on_reals("expm1", x, [](const Tensor& real) {
    const Tensor ratio =
        approximate(real, -1, 1, {8, 14}, [](long double t) { return std::expm1(t) / t; });
    return where(magnitude(real) < 1, real * ratio, exp(real) - 1);
  });
}

Tensor log(const Tensor& x) {
  return on_reals(x, [](const Tensor& real) { return log2(real) * ln2; });
}

Tensor log10(const Tensor& x) {
  return on_reals(x, [](const Tensor& real) { return log2(real) * (ln2 * std::numbers::log10e); });
}

Tensor log1p(const Tensor& x) {
  return on_reals("log1p", x, [](const Tensor& real) {
    // The quotient makes up for the rounding of the sum.
    const Tensor sum = 1 + real;
    return where(sum == 1, real, log(sum) * where(sum < huge, real / (sum - 1), 1));
  });
}

Tensor logaddexp(const TensorLike& a, const TensorLike& b) {
  const Operands x = prepare("logaddexp", a, b, true);
  // The difference of equal infinities would be NaN.
  const Tensor gap = where(x.a == x.b, 0, magnitude(x.a - x.b));
  return as_type(named("logaddexp", {x.a, x.b}, maximum(x.a, x.b) + log1p(exp(-gap))), x.result);
}

Tensor xlogy(const TensorLike& x, const TensorLike& y) {
  const auto [a, b, result] = prepare("xlogy", x, y, true);
  const Tensor product = a * log(b);
  // This form has the right gradient at a = 0, but its value there could be -0.
  const Tensor smooth = where((a == 0) & ((b <= 0) | isinf(b)), 0, product);
  return as_type(same_as(smooth, where((a == 0) & ~isnan(b), 0, product)), result);
}

Tensor hypot(const TensorLike& a, const TensorLike& b) {
  const Operands x = prepare("hypot", a, b, true);
  const Tensor longer = maximum(abs(x.a), abs(x.b));
  const Tensor ratio = where(longer == 0, 0, minimum(abs(x.a), abs(x.b)) / longer);
  const Tensor length = where(isinf(x.a) | isinf(x.b), infinity, longer * sqrt(1 + ratio * ratio));
  return as_type(named("hypot", {x.a, x.b}, length), x.result);
}

Tensor tan(const Tensor& x) {
  return on_reals(x, [](const Tensor& real) { return sin(real) / cos(real); });
}

Tensor atan2(const TensorLike& y, const TensorLike& x) {
  const Operands point = prepare("atan2", y, x, true);
  const Tensor rise = abs(point.a), run = abs(point.b);
  const Tensor slope = where(rise == run, sign(rise), minimum(rise, run) / maximum(rise, run));
  const Tensor eighth = small_atan(slope);
  const Tensor quarter = where(rise > run, pi / 2 - eighth, eighth);
  const Tensor angle = copysign(where(signbit(point.b), pi - quarter, quarter), point.a);
  return as_type(named("atan2", {point.a, point.b}, angle), point.result);
}

Tensor atan(const Tensor& x) {
  return on_reals(x, [](const Tensor& real) { return atan2(real, 1); });
}

Tensor asin(const Tensor& x) {
  return on_reals(x, [](const Tensor& real) { return atan2(real, other_side(real)); });
}

Tensor acos(const Tensor& x) {
  return on_reals(x, [](const Tensor& real) { return atan2(other_side(real), real); });
}

Tensor sinh(const Tensor& x) {
  return on_reals("sinh", x, [](const Tensor& real) {
    const Tensor size = magnitude(real), half = half_exp(size);
    const Tensor ratio = approximate(real * real, 0, 1, {4, 8}, [](long double z) {
      return std::sinh(std::sqrt(z)) / std::sqrt(z);
    });
    return where(size < 1, real * ratio, copysign(half - 0.25 / half, real));
  });
}

Tensor cosh(const Tensor& x) {
  return on_reals("cosh", x, [](const Tensor& real) {
    const Tensor half = half_exp(magnitude(real));
    return half + 0.25 / half;
  });
}

Tensor asinh(const Tensor& x) {
  return on_reals("asinh", x, [](const Tensor& real) {
    const Tensor size = magnitude(real), squared = real * real;
    const Tensor near = log1p(size + squared / (1 + sqrt(1 + squared)));
    return copysign(where(size < huge, near, log(size) + ln2), real);
  });
}

Tensor acosh(const Tensor& x) {
  return on_reals("acosh", x, [](const Tensor& real) {
    return where(real < huge, log1p(real - 1 + sqrt(real - 1) * sqrt(real + 1)), log(real) + ln2);
  });
}

Tensor atanh(const Tensor& x) {
  return on_reals("atanh", x, [](const Tensor& real) {
    const Tensor size = magnitude(real);
    return copysign(log1p(2 * size / (1 - size)) * 0.5, real);
  });
}

}  // namespace snell
