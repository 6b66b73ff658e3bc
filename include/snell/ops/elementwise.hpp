// Ops that make each element from the same element of their arguments, which broadcast.
#pragma once

#include "snell/ops/arguments.hpp"

namespace snell {

// Arithmetic.

Tensor operator+(const TensorLike& a, const TensorLike& b);
Tensor operator-(const TensorLike& a, const TensorLike& b);
Tensor operator*(const TensorLike& a, const TensorLike& b);
/// True division: integers give f32.
Tensor operator/(const TensorLike& a, const TensorLike& b);
/// The same as `remainder`.
Tensor operator%(const TensorLike& a, const TensorLike& b);
Tensor operator-(const Tensor& x);
Tensor neg(const Tensor& x);
Tensor abs(const Tensor& x);
/// 0 for a NaN.
Tensor sign(const Tensor& x);
Tensor copysign(const TensorLike& size, const TensorLike& sign);
Tensor square(const Tensor& x);
Tensor floor_divide(const TensorLike& a, const TensorLike& b);
/// Takes the sign of `b`.
Tensor remainder(const TensorLike& a, const TensorLike& b);
/// Takes the sign of `a`.
Tensor fmod(const TensorLike& a, const TensorLike& b);
Tensor pow(const TensorLike& base, const TensorLike& exponent);
Tensor maximum(const TensorLike& a, const TensorLike& b);
Tensor minimum(const TensorLike& a, const TensorLike& b);
/// If one argument is NaN, these two return the other.
Tensor fmax(const TensorLike& a, const TensorLike& b);
Tensor fmin(const TensorLike& a, const TensorLike& b);
Tensor clamp(const Tensor& x, const std::optional<TensorLike>& min,
             const std::optional<TensorLike>& max = {});
Tensor floor(const Tensor& x);
Tensor ceil(const Tensor& x);
Tensor trunc(const Tensor& x);
Tensor frac(const Tensor& x);
/// Ties go to the even number.
Tensor round(const Tensor& x);
Tensor lerp(const Tensor& start, const Tensor& end, const TensorLike& weight);
/// By default the infinities become the type's greatest and least finite values.
Tensor nan_to_num(const Tensor& x, double nan = 0, std::optional<double> posinf = {},
                  std::optional<double> neginf = {});

// Functions of real numbers. Integers give f32.

Tensor exp(const Tensor& x);
Tensor exp2(const Tensor& x);
Tensor expm1(const Tensor& x);
Tensor log(const Tensor& x);
Tensor log2(const Tensor& x);
Tensor log10(const Tensor& x);
Tensor log1p(const Tensor& x);
Tensor logaddexp(const TensorLike& a, const TensorLike& b);
/// x * log(y), and 0 where x is 0.
Tensor xlogy(const TensorLike& x, const TensorLike& y);
Tensor sin(const Tensor& x);
Tensor cos(const Tensor& x);
Tensor tan(const Tensor& x);
Tensor asin(const Tensor& x);
Tensor acos(const Tensor& x);
Tensor atan(const Tensor& x);
Tensor atan2(const TensorLike& y, const TensorLike& x);
Tensor sinh(const Tensor& x);
Tensor cosh(const Tensor& x);
Tensor tanh(const Tensor& x);
Tensor asinh(const Tensor& x);
Tensor acosh(const Tensor& x);
Tensor atanh(const Tensor& x);
Tensor sqrt(const Tensor& x);
Tensor rsqrt(const Tensor& x);
Tensor reciprocal(const Tensor& x);
Tensor hypot(const TensorLike& a, const TensorLike& b);
Tensor erf(const Tensor& x);
Tensor erfc(const Tensor& x);
Tensor erfinv(const Tensor& x);
Tensor lgamma(const Tensor& x);
Tensor digamma(const Tensor& x);

// Activations. Integers give f32.

Tensor sigmoid(const Tensor& x);
Tensor silu(const Tensor& x);
/// `approximate` is "none" or "tanh".
Tensor gelu(const Tensor& x, std::string_view approximate = "none");
/// Keeps an integer's type.
Tensor relu(const Tensor& x);
Tensor leaky_relu(const Tensor& x, double negative_slope = 0.01);
Tensor elu(const Tensor& x, double alpha = 1);
Tensor softplus(const Tensor& x, double beta = 1, double threshold = 20);
Tensor logsigmoid(const Tensor& x);
Tensor mish(const Tensor& x);
Tensor hardsigmoid(const Tensor& x);
Tensor hardswish(const Tensor& x);
/// The first half of the axis times the sigmoid of the second.
Tensor glu(const Tensor& x, int axis = -1);

// Comparisons, logic and bits.

Tensor operator==(const TensorLike& a, const TensorLike& b);
Tensor operator!=(const TensorLike& a, const TensorLike& b);
Tensor operator<(const TensorLike& a, const TensorLike& b);
Tensor operator<=(const TensorLike& a, const TensorLike& b);
Tensor operator>(const TensorLike& a, const TensorLike& b);
Tensor operator>=(const TensorLike& a, const TensorLike& b);
Tensor isnan(const Tensor& x);
Tensor isinf(const Tensor& x);
Tensor isfinite(const Tensor& x);
Tensor signbit(const Tensor& x);
Tensor logical_and(const Tensor& a, const Tensor& b);
Tensor logical_or(const Tensor& a, const Tensor& b);
Tensor logical_xor(const Tensor& a, const Tensor& b);
Tensor logical_not(const Tensor& x);
Tensor operator&(const TensorLike& a, const TensorLike& b);
Tensor operator|(const TensorLike& a, const TensorLike& b);
Tensor operator^(const TensorLike& a, const TensorLike& b);
Tensor operator~(const Tensor& x);
Tensor operator<<(const TensorLike& a, const TensorLike& b);
Tensor operator>>(const TensorLike& a, const TensorLike& b);
Tensor where(const Tensor& condition, const TensorLike& a, const TensorLike& b);
Tensor masked_fill(const Tensor& x, const Tensor& mask, const TensorLike& value);
Tensor tril(const Tensor& x, const Dim& diagonal = 0);
Tensor triu(const Tensor& x, const Dim& diagonal = 0);

}  // namespace snell
