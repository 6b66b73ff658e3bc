// Sums of products, seen as products of matrices.
#pragma once

#include "algebra/rules.hpp"

namespace snell {

/// Σ over the depth of left[rows, depth] · right[columns, depth], for each value of any other axes.
struct Contraction {
  Term left, right;
  Expr columns;
};

/// For each member of the loop: one contraction for each summand of its body, if all can run as
/// matrix products with these rows into one tile of sums of this type. Otherwise none.
std::vector<std::vector<Contraction>> contractions(const Loop& loop, const Expr& rows, DType type);

/// What a cast converts, or else the term itself.
inline const Term& uncast(const Term& term) {
  return is_map(term, Op::Cast) ? term->operands[0] : term;
}

inline int64_t length_of(const Expr& axis) { return typical(extent_of(axis)); }

/// An index at this place along an axis, at the start of the other axes and at typical sizes.
inline int64_t typical_at(const Expr& index, const Expr& axis, int64_t place) {
  return evaluate(index, [&](const Atom& atom) {
    if (atom.kind == Atom::Kind::Symbol) return offset_of(atom.a);
    return atom.hash == as_atom(axis)->hash ? place : 0;
  });
}

}  // namespace snell
