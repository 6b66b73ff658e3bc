// The mean and the variance that `var`, `stddev` and the norms share.
#pragma once

#include "ops/primitives.hpp"

namespace snell::ops {

/// Moments along some axes, which are kept with size 1. One of the elements is subtracted first, so
/// that an offset common to all of them costs no precision, and equal elements have a variance of
/// exactly 0.
struct Moments {
  /// `x` is in its working type.
  Moments(const Tensor& x, const std::vector<int>& axes);

  /// Its error is small relative to the elements' spread, but not always relative to the mean
  /// itself.
  Tensor mean;
  Tensor centred;
  Tensor sum_of_squares;  ///< Of the centred elements.
};

/// The largest magnitude rounded down to a power of two, clamped so that it and its reciprocal are
/// normal numbers. Dividing by it is exact, and keeps squares from overflowing or underflowing.
Tensor unit_of_elements(const Tensor& x, const std::vector<int>& axes);

/// `var` in one pass fewer, for elements whose squares neither overflow nor underflow.
Tensor unscaled_var(const Tensor& x, const AxisList& axes, double correction, bool keepdim);

}  // namespace snell::ops
