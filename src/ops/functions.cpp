// Functions of one real number.
#include <cmath>
#include <numbers>

#include "ops/primitives.hpp"

namespace snell {
using namespace ops;
namespace {

/// Applies `function` in f32 or f64.
template <class Function>
Tensor on_reals(const Tensor& x, const Function& function) {
  const DType result = is_float(x.dtype()) ? x.dtype() : DType::F32;
  return to(function(to(x, working_type(result))), result);
}

Tensor on_reals(const Tensor& x, Op op) {
  return on_reals(x, [op](const Tensor& real) { return map(op, {real}); });
}

/// The polynomial in `u` that meets `function` at `terms` Chebyshev points of [-1, 1].
template <class Function>
Tensor interpolate(const Tensor& u, int terms, const Function& function) {
  const auto coefficient = [&](int degree) {
    long double total = 0;
    for (int point = 0; point < terms; point++) {
      const long double angle = std::numbers::pi_v<long double> * (point + 0.5L) / terms;
      total += function(std::cos(angle)) * std::cos(degree * angle);
    }
    return static_cast<double>(2 * total / terms);
  };
  // Clenshaw's recurrence.
  Tensor previous = zeros_like(u);
  Tensor current = literal_like(u, coefficient(terms - 1));
  for (int degree = terms - 2; degree > 0; degree--) {
    const Tensor next = u * 2 * current + (coefficient(degree) - previous);
    previous = current;
    current = next;
  }
  return u * current + (coefficient(0) / 2 - previous);
}

/// For z >= 0. With t = 2 / (2 + z), erfc(z) * exp(z^2) / t is so smooth in t that a short
/// polynomial gives it to the type's precision, up to where erfc underflows.
Tensor erfc(const Tensor& z) {
  const bool wide = z.dtype() == DType::F64;
  const double least_t = 2.0 / (2 + (wide ? 26 : 10));
  const double middle = (1 + least_t) / 2;
  const double radius = (1 - least_t) / 2;
  const Tensor t = 2 / (z + 2);
  const Tensor factor = interpolate((t - middle) * (1 / radius), wide ? 24 : 10, [&](auto u) {
    const long double point_t = middle + radius * u;
    const long double point_z = 2 / point_t - 2;
    return std::erfc(point_z) * std::exp(point_z * point_z) / point_t;
  });
  return t * factor * exp(-(z * z));
}

}  // namespace

Tensor exp(const Tensor& x) {
  return on_reals(x, [](const Tensor& real) { return exp2(real * std::numbers::log2e); });
}

Tensor log(const Tensor& x) {
  return on_reals(x, [](const Tensor& real) { return log2(real) * std::numbers::ln2; });
}

Tensor exp2(const Tensor& x) { return on_reals(x, Op::Exp2); }
Tensor log2(const Tensor& x) { return on_reals(x, Op::Log2); }
Tensor sin(const Tensor& x) { return on_reals(x, Op::Sin); }
Tensor cos(const Tensor& x) { return on_reals(x, Op::Cos); }
Tensor tanh(const Tensor& x) { return on_reals(x, Op::Tanh); }
Tensor sqrt(const Tensor& x) { return on_reals(x, Op::Sqrt); }
Tensor rsqrt(const Tensor& x) { return on_reals(x, Op::Rsqrt); }
Tensor reciprocal(const Tensor& x) { return on_reals(x, Op::Recip); }

Tensor sigmoid(const Tensor& x) {
  return on_reals(x, [](const Tensor& real) { return reciprocal(1 + exp(-real)); });
}

Tensor silu(const Tensor& x) {
  return on_reals(x, [](const Tensor& real) { return real * sigmoid(real); });
}

Tensor gelu(const Tensor& x, std::string_view approximate) {
  using std::numbers::sqrt2, std::numbers::inv_sqrtpi;
  if (approximate != "none" && approximate != "tanh")
    fail("gelu: approximate is \"none\" or \"tanh\", not \"{}\"", approximate);
  return on_reals(x, [&](const Tensor& real) {
    if (approximate == "tanh")
      return real * 0.5 * (1 + tanh((real + pow(real, 3) * 0.044715) * (sqrt2 * inv_sqrtpi)));
    const Tensor tail = erfc(abs(real) * (1 / sqrt2)) * 0.5;
    return real * where(real < 0, tail, 1 - tail);
  });
}

Tensor relu(const Tensor& x) { return map(Op::Max, {x, zeros_like(x)}); }

}  // namespace snell
