// The mean and the variance that `var`, `stddev` and the norms share.
#pragma once

#include "ops/primitives.hpp"

namespace snell::ops {

/// Moments along some axes, which the sums keep. They are taken about one of the elements: so an
/// offset that all elements share costs no digits, and equal elements have exactly no variance.
struct Moments {
  /// `x` is in its working type.
  Moments(const Tensor& x, const std::vector<int>& axes);

  /// Its error is small beside the elements' spread, but need not be small beside itself.
  Tensor mean;
  Tensor centred;
  Tensor sum_of_squares;  ///< Of the centred elements.
};

/// `var` in one pass fewer, for elements whose squares neither overflow nor underflow.
Tensor unscaled_var(const Tensor& x, const AxisList& axes, double correction, bool keepdim);

}  // namespace snell::ops
