// How much work a term takes to evaluate, and how much of it repeating data saves.
//
// If the tensors that a term loads repeat, so does the term along an axis that it uses only in
// their indices. A fold along such an axis need only be evaluated over one period.
#pragma once

#include "algebra/kernel.hpp"

namespace snell {

class Repetition {
 public:
  /// `periods` are by parameter: after how many elements it repeats, or 0.
  Repetition(const Kernel& kernel, std::vector<int64_t> periods, std::vector<int64_t> symbols)
      : kernel_(kernel), periods_(std::move(periods)), symbols_(std::move(symbols)) {}

  /// After how many steps along the axis the term has the same value; 0 if it is not known to.
  int64_t period(const Term& term, const Expr& axis);
  /// About how many scalar operations evaluate the term for all values of the `moving` free axes
  /// and one value of the others, if each fold's results are remembered.
  double work(const Term& term, std::span<const Expr> moving = {});

 private:
  /// The same for the remainder of `e` by `modulus`, or with a modulus of 0 for `e` itself.
  int64_t period(const Expr& e, const Expr& axis, int64_t modulus);
  double distinct_values(const Term& term, const Expr& axis);

  const Kernel& kernel_;
  std::vector<int64_t> periods_, symbols_;
  std::unordered_map<Hash, int64_t> known_;
};

}  // namespace snell
