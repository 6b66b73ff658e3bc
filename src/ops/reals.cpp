#include "ops/reals.hpp"

#include <cmath>
#include <numbers>

namespace snell::ops {

Tensor on_reals(const Tensor& x, const std::function<Tensor(const Tensor&)>& function) {
  const DType result = is_float(x.dtype()) ? x.dtype() : DType::F32;
  return as_type(function(as_type(x, working_type(result))), result);
}

Tensor on_reals(Name op, const Tensor& x, const std::function<Tensor(const Tensor&)>& function) {
  return on_reals(x, [&](const Tensor& real) { return named(op, {real}, function(real)); });
}

Tensor root(const Tensor& x, double exponent) {
  return same_as(where(x == 0, 0, pow(where(x == 0, 1, x), exponent)), pow(x, exponent));
}

Tensor polynomial(const Tensor& x, const std::vector<double>& coefficients) {
  Tensor result = literal_like(x, coefficients.back());
  for (auto next = coefficients.rbegin() + 1; next != coefficients.rend(); ++next)
    result = result * x + *next;
  return result;
}

Tensor approximate(const Tensor& x, double low, double high, Terms terms,
                   const std::function<long double(long double)>& function) {
  const int count = x.dtype() == DType::F64 ? terms.f64 : terms.f32;
  const double middle = (low + high) / 2;
  const double radius = (high - low) / 2;
  // The Chebyshev series in u = (x - middle) / radius is added up power by power.
  std::vector<long double> total(count), chebyshev(count + 1), previous(count + 1);
  chebyshev[0] = previous[1] = 1;
  for (int degree = 0; degree < count; degree++) {
    long double weight = 0;
    for (int point = 0; point < count; point++) {
      const long double angle = std::numbers::pi_v<long double> * (point + 0.5L) / count;
      weight += function(middle + radius * std::cos(angle)) * std::cos(degree * angle);
    }
    weight *= (degree == 0 ? 1.0L : 2.0L) / count;
    for (int power = 0; power < count; power++) total[power] += weight * chebyshev[power];
    for (int power = 0; power <= count; power++)
      previous[power] = (power > 0 ? 2 * chebyshev[power - 1] : 0) - previous[power];
    std::swap(previous, chebyshev);
  }
  std::vector<double> coefficients;
  for (int power = 0; power < count; power++)
    coefficients.push_back(
        static_cast<double>(total[power] / std::pow(static_cast<long double>(radius), power)));
  return polynomial(middle == 0 ? x : x - middle, coefficients);
}

}  // namespace snell::ops
