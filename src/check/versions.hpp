// Arithmetic that shows how much rounding can change a result.
//
// Every value has eight versions. The first is computed in f64. In the others, each inexact result
// is perturbed by about one rounding error of its own type, and overflows and underflows as that
// type does. The spread of the final versions shows how far a correct kernel may be from the first,
// including the effect of any cancellation. Each perturbation comes from a hash of the value, so
// equal values are perturbed alike and a tie stays a tie.
#pragma once

#include <array>

#include "graph/base.hpp"
#include "graph/scalar.hpp"

namespace snell {

inline constexpr int version_count = 8;
using Versions = std::array<Scalar, version_count>;

/// A correct kernel differs from the first version by at most this many times the spread.
inline constexpr double spread_factor = 6;

/// The largest distance from the first version of a float to another. NaN unless all are finite.
double spread_of(const Versions& x);
bool all_equal(const Versions& x);
Versions all_versions(Scalar value);

/// How results of one type are rounded.
struct Rounding {
  double unit = 0;      ///< The largest relative error.
  double smallest = 0;  ///< The least positive value. What is smaller may become 0.
  double largest = 0;

  bool is_exact(double x) const;
  /// Perturbs every version but the first. With `may_be_exact`, values that the type holds exactly
  /// are left alone.
  void disturb(Versions& x, bool may_be_exact) const;
};
Rounding rounding_of(DType type);

/// `apply` for all the versions of `count` operands. Where a comparison, a floor or a cast is so
/// close that rounding could decide it, some versions go each way.
Versions apply_to_versions(Op op, DType result, DType operand, const Versions* x, size_t count);

/// A sum of floats, whose terms may be added in any order.
class UnorderedSum {
 public:
  /// Adds `times` copies of a term.
  void add(const Versions& term, double times);
  void add(double exact_term, double times);
  /// Adds a rounding error to one version alone.
  void add_error(int version, double error) { recent_[version] += error; }
  /// To be called every few hundred terms: adding in two levels keeps the f64 sums accurate.
  void end_block();

  /// How many of the terms were not 0.
  double count() const { return count_; }
  /// The sum, perturbed by `error` times the sum of the addends' magnitudes plus `bias` times the
  /// result.
  Versions finish(const Rounding& rounding, double error, double bias) const;

 private:
  void count_term(double term, double times);

  std::array<double, version_count> recent_{}, earlier_{};
  double recent_exact_ = 0, size_ = 0, count_ = 0;
  Hash order_ = 0;
};

}  // namespace snell
