// The value of any term at one point, with floats in f64. The rules are tested against it.
#pragma once

#include "algebra/term.hpp"

namespace snell {

class Evaluator {
 public:
  using Loader = std::function<Scalar(const Term& load, std::span<const int64_t> index)>;
  Evaluator(std::vector<int64_t> symbols, Loader loader)
      : symbols_(std::move(symbols)), loader_(std::move(loader)) {}

  void bind(const Expr& axis, int64_t value) { positions_[id_of(axis)] = value; }
  Scalar value(const Term& term);
  int64_t value(const Expr& e);

 private:
  Scalar compute(const Term& term);
  const std::vector<Scalar>& prefixes(const Term& scan);
  const std::vector<Scalar>& run(const Term& fold);
  Hash point(const Term& term);

  std::vector<int64_t> symbols_;
  Loader loader_;
  std::map<int, int64_t> positions_;                      ///< By the axes' ids.
  std::unordered_map<Hash, Scalar> running_, previous_;   ///< By member.
  std::vector<std::pair<Hash, Scalar>> recent_{1 << 14};  ///< Values, by term and point.
  std::unordered_map<Hash, std::vector<Scalar>> folds_;   ///< By fold or scan, and point.
};

}  // namespace snell
