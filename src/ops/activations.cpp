// Activation functions.
#include <cmath>
#include <numbers>

#include "ops/reals.hpp"

namespace snell {
using namespace ops;
using std::numbers::sqrt2, std::numbers::inv_sqrtpi;
namespace {

/// The chance that a standard normal number is above `size`, to the precision of `result`.
Tensor normal_tail(const Tensor& size, DType result) {
  if (result == DType::F64) return erfc(size * (1 / sqrt2)) * 0.5;
  // Minimax fits of the tail's log2, which go to -infinity for large arguments. Their errors in the
  // tail are 3e-7 and 1e-8.
  const std::vector<double> coarse = {
      -1, -1.15109134, -0.459254712, -5.25611676e-2, 7.39746448e-3, -5.20448724e-4};
  const std::vector<double> fine = {-1,
                                    -1.15110517,
                                    -0.45920819,
                                    -5.24961762e-2,
                                    7.06341956e-3,
                                    -1.36935894e-4,
                                    -1.86180434e-4,
                                    3.937773e-5,
                                    -2.83491613e-6};
  return exp2(polynomial(size, is_half(result) ? coarse : fine));
}

/// log(1 + exp(−|x|)), which needs no logarithm: the exponential is at most 1.
Tensor soft_part(const Tensor& x, DType result) {
  const Tensor power = exp(-magnitude(x));
  return power * approximate(power, 0, 1, {is_half(result) ? 6 : 10, 22},
                             [](long double t) { return std::log1p(t) / t; });
}

Tensor ramp(const Tensor& x) {
  return same_as(where(x <= -3, 0, where(x < 3, (x + 3) / 6, 1)), clamp(x + 3, 0, 6) / 6);
}

}  // namespace

Tensor sigmoid(const Tensor& x) {
  return on_reals("sigmoid", x, [](const Tensor& real) { return reciprocal(1 + exp(-real)); });
}

Tensor silu(const Tensor& x) {
  return on_reals(x, [](const Tensor& real) { return real * sigmoid(real); });
}

Tensor gelu(const Tensor& x, std::string_view approximate) {
  if (approximate != "none" && approximate != "tanh")
    fail("gelu: approximate is \"none\" or \"tanh\", not \"{}\"", approximate);
  return on_reals(x, [&](const Tensor& real) {
    if (approximate == "tanh")
      return real * 0.5 * (1 + tanh((real + pow(real, 3) * 0.044715) * (sqrt2 * inv_sqrtpi)));
    const Tensor tail = normal_tail(magnitude(real), x.dtype());
    return real * named("normal_cdf", {real}, where(real < 0, tail, 1 - tail));
  });
}

Tensor relu(const Tensor& x) { return named("relu", {x}, map(Op::Max, {x, zeros_like(x)})); }

Tensor leaky_relu(const Tensor& x, double negative_slope) {
  return on_reals(x,
                  [&](const Tensor& real) { return where(real > 0, real, real * negative_slope); });
}

Tensor elu(const Tensor& x, double alpha) {
  return on_reals(x, [&](const Tensor& real) {
    const auto piecewise = [&](const Tensor& low) {
      return where(real > 0, real, expm1(low) * alpha);
    };
    return same_as(piecewise(where(real > 0, 0, real)), piecewise(real));
  });
}

Tensor softplus(const Tensor& x, double beta, double threshold) {
  return on_reals(x, [&](const Tensor& real) {
    const Tensor scaled = real * beta;
    const Tensor soft = (maximum(scaled, 0) + soft_part(scaled, x.dtype())) / beta;
    return where(scaled > threshold, real, same_as(logaddexp(scaled, 0) / beta, soft));
  });
}

Tensor logsigmoid(const Tensor& x) {
  return on_reals(x, [&](const Tensor& real) {
    return same_as(-logaddexp(-real, 0), minimum(real, 0) - soft_part(real, x.dtype()));
  });
}

Tensor mish(const Tensor& x) {
  return on_reals(x, [](const Tensor& real) {
    // With e = exp(x), tanh(log(1 + e)) is n / (n + 2) for n = e · (e + 2). From 20 on, that is 1.
    const Tensor power = exp(real);
    const Tensor n = power * (power + 2);
    return real * same_as(tanh(softplus(real)), where(real > 20, 1, n * reciprocal(n + 2)));
  });
}

Tensor hardsigmoid(const Tensor& x) { return on_reals(x, ramp); }

Tensor hardswish(const Tensor& x) {
  return on_reals(x, [](const Tensor& real) { return real * ramp(real); });
}

Tensor glu(const Tensor& x, int axis) {
  if (x.size(checked_axis("glu", x, axis)) % 2 != 0)
    fail("glu: cannot halve axis {} of {}", axis, to_string(x.shape()));
  return on_reals(x, [&](const Tensor& real) {
    const std::vector<Tensor> halves = chunk(real, 2, axis);
    return halves[0] * sigmoid(halves[1]);
  });
}

}  // namespace snell
