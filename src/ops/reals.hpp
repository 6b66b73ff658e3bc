// What the functions of real numbers are built with.
#pragma once

#include "ops/promotion.hpp"

namespace snell::ops {

/// Applies `function` in f32 or f64. The result has the type of `x`, or is f32 for integers.
Tensor on_reals(const Tensor& x, const std::function<Tensor(const Tensor&)>& function);

/// The same, and leaves the op's name on the result.
Tensor on_reals(Name op, const Tensor& x, const std::function<Tensor(const Tensor&)>& function);

/// x to a power under 1, for x >= 0. Its gradient at 0 is taken to be 0.
Tensor root(const Tensor& x, double exponent);

/// The coefficients start with the constant.
Tensor polynomial(const Tensor& x, const std::vector<double>& coefficients);

/// How many terms reach the precision of each type.
struct Terms {
  int f32, f64;
};

/// The polynomial that meets a smooth `function` at the Chebyshev points of [low, high].
Tensor approximate(const Tensor& x, double low, double high, Terms terms,
                   const std::function<long double(long double)>& function);

/// |x| in one instruction, where the sign of a zero does not matter.
inline Tensor magnitude(const Tensor& x) { return map(Op::Max, {x, -x}); }

}  // namespace snell::ops
