// Sums of products, seen as products of matrices.
#pragma once

#include "algebra/rules.hpp"

namespace snell {

/// Σ over the depth of left[rows, depth] · right[columns, depth], for each value of any other axes.
struct Contraction {
  Term left, right;
  Expr columns;
};

/// For each member of the loop: its operands, if it can run as a matrix product with these rows
/// and sums of this type.
std::vector<std::optional<Contraction>> contractions(const Loop& loop, const Expr& rows,
                                                     DType type);

/// What a cast converts, or else the term itself.
inline const Term& uncast(const Term& term) {
  return is_map(term, Op::Cast) ? term->operands[0] : term;
}

inline int64_t length_of(const Expr& axis) { return typical(extent_of(axis)); }

}  // namespace snell
