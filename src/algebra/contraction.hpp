// Sums of products, seen as products of matrices.
#pragma once

#include "algebra/rules.hpp"

namespace snell {

/// Σ over the depth of left[rows, depth] · right[columns, depth], for each value of any other axes.
struct Contraction {
  Term left, right;
  Expr columns;
};

/// By member: the contraction that it is, if it is one and the rest of the fold allows it.
std::vector<std::optional<Contraction>> contractions(const Loop& loop, const Expr& rows);

inline bool widens_byte_float(const Term& term) {
  return is_map(term, Op::Cast) && is_byte_float(term->operands[0]->type);
}

inline int64_t length_of(const Expr& axis) { return typical(extent_of(axis)); }

/// The forms of `form` whose contractions have their operands as the target wants them: for matrix
/// instructions on this type, or in panels for SIMD registers.
std::vector<Form> packed_forms(const Form& form, DType type, const Target& target);

/// For a form of one stage whose folds are plain. Nothing if it has no contraction that suits.
std::optional<Form> narrowed_form(const Form& form, const Target& target);

}  // namespace snell
