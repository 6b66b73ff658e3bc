// The error function, the gamma function, and their relatives.
#include <cmath>
#include <numbers>

#include "ops/reals.hpp"

namespace snell {
using namespace ops;
using std::numbers::inv_sqrtpi, std::numbers::pi;
namespace {

/// For z >= 0. With t = 2 / (2 + z), erfc(z) * exp(z²) / t is so smooth in t that a short
/// polynomial gives it to the type's precision, up to where erfc underflows.
Tensor upper_tail(const Tensor& z) {
  const double least_t = 2.0 / (2 + (z.dtype() == DType::F64 ? 27 : 10));
  const Tensor t = 2 / (z + 2);
  const Tensor factor = approximate(t, least_t, 1, {10, 24}, [](long double point_t) {
    const long double point_z = 2 / point_t - 2;
    return std::erfc(point_z) * std::exp(point_z * point_z) / point_t;
  });
  return t * factor * exp(-(z * z));
}

/// From here on, Stirling's series reach the precision of f64 in eight terms.
constexpr int far = 9;

/// The sum over k >= 1 of B(2k) * weight(2k) / x^(2k - 2), where B are the Bernoulli numbers.
template <class Weight>
Tensor bernoulli_series(const Tensor& x, const Weight& weight) {
  std::vector<double> terms = {1.0 / 6,  -1.0 / 30,     1.0 / 42, -1.0 / 30,
                               5.0 / 66, -691.0 / 2730, 7.0 / 6,  -3617.0 / 510};
  if (x.dtype() != DType::F64) terms.resize(3);
  for (int k = 0; k < std::ssize(terms); k++) terms[k] *= weight(2.0 * (k + 1));
  return polynomial(reciprocal(x * x), terms);
}

/// For x >= 0.
Tensor positive_lgamma(const Tensor& x) {
  const Tensor series = bernoulli_series(x, [](double n) { return 1 / (n * (n - 1)); });
  const Tensor stirling = (x - 0.5) * (log(x) - 1) + (std::log(2 * pi) - 1) / 2 + series / x;
  // gamma(x + 1) = x * gamma(x) reduces the argument to a point near 2, where lgamma is 0.
  const Tensor whole = round(x), rest = x - whole;
  Tensor steps = where(whole == 0, x * (x + 1), where(whole == 1, x, 1));
  for (int k = 2; k < far; k++) steps = where(whole > k, steps * (rest + k), steps);
  const Tensor beside_two = rest * approximate(rest, -0.5, 0.5, {10, 20}, [](long double t) {
                              return std::lgamma(2 + t) / t;
                            });
  return where(x < far, beside_two + where(whole < 2, -log(steps), log(steps)), stirling);
}

/// For x >= 0.
Tensor positive_digamma(const Tensor& x) {
  const Tensor moved = x + far;
  const Tensor series = bernoulli_series(moved, [](double n) { return 1 / n; });
  Tensor steps = 0.5 / moved + series / (moved * moved);
  for (int k = far - 1; k > 0; k--) steps = steps + reciprocal(x + k);
  return log(moved) - steps - reciprocal(x);
}

}  // namespace

Tensor erf(const Tensor& x) {
  return on_reals("erf", x, [&](const Tensor& real) {
    if (x.dtype() == DType::F64) {
      const Tensor ratio = approximate(real * real, 0, 1, {.f64 = 13}, [](long double z) {
        return std::erf(std::sqrt(z)) / std::sqrt(z);
      });
      const Tensor size = magnitude(real);
      return where(size < 1, real * ratio, copysign(1 - upper_tail(size), real));
    }
    // Minimax fits of atanh(erf(x)) / x in x². Their relative errors in erf are 4e-6 and 1e-7.
    const std::vector<double> coarse = {1.12837493, 0.102851942, -4.07938322e-4, -4.46348015e-4,
                                        3.54546501e-5};
    const std::vector<double> fine = {1.12837923,    0.102769054,    -1.91830899e-4, -6.1978458e-4,
                                      8.76373015e-5, -5.66847075e-6, 1.41851956e-7};
    return tanh(real * polynomial(real * real, is_half(x.dtype()) ? coarse : fine));
  });
}

Tensor erfc(const Tensor& x) {
  return on_reals("erfc", x, [](const Tensor& real) {
    const Tensor tail = upper_tail(magnitude(real));
    return where(real < 0, 2 - tail, tail);
  });
}

Tensor erfinv(const Tensor& x) {
  return on_reals("erfinv", x, [](const Tensor& real) {
    const Tensor size = abs(real);
    // Winitzki's closed form is within 0.4%, and each of Halley's steps triples the digits.
    constexpr double shape = 0.147;
    const Tensor depth = -(log1p(size) + log1p(-size));
    const Tensor middle = 2 / (pi * shape) - depth / 2;
    Tensor y = sqrt(relu(sqrt(middle * middle + depth / shape) - middle));
    for (int step = real.dtype() == DType::F64 ? 3 : 2; step > 0; step--) {
      const Tensor excess = where(size < 0.5, erf(y) - size, (1 - size) - upper_tail(y));
      const Tensor newton = excess * exp(y * y) * (0.5 / inv_sqrtpi);
      y = y - newton / (1 + y * newton);
    }
    return copysign(where(size == 1, infinity, y), real);
  });
}

Tensor lgamma(const Tensor& x) {
  return on_reals("lgamma", x, [](const Tensor& real) {
    const Tensor size = abs(real), direct = positive_lgamma(size);
    const Tensor wave = abs(sin((real - round(real)) * pi)) * (1 / pi);
    const Tensor reflected = -(log(wave) + log(size) + direct);
    return where(size == infinity, infinity, where(real < 0, reflected, direct));
  });
}

Tensor digamma(const Tensor& x) {
  return on_reals(x, [](const Tensor& real) {
    const Tensor direct = positive_digamma(where(real < 0, 1 - real, real));
    const Tensor rest = where(real < 0, real - round(real), 0.25);
    return where(real < 0, where(rest == 0, NAN, direct - pi / tan(rest * pi)), direct);
  });
}

}  // namespace snell
