// Helpers for taking folds apart and building new ones, which many rules share.
#pragma once

#include "algebra/term.hpp"

namespace snell {

/// The parts of an ordinary reduction: a fold that has one member, no repair and no bounds.
struct Plain {
  Op op;
  Expr axis;
  Term body;
};
/// The parts of `term`, if it is such a reduction. Its axis becomes the free axis `axis_id`.
std::optional<Plain> as_plain(const Term& term, int axis_id);
/// The operands of a chain of one op, however it is bracketed: (a·b)·c gives a, b and c.
std::vector<Term> unbracketed(const Term& term, Op op);
inline std::vector<Term> factors(const Term& term) { return unbracketed(term, Op::Mul); }
inline std::vector<Term> summands(const Term& term) { return unbracketed(term, Op::Add); }
Term product(DType type, std::span<const Term> factors);
/// Null stands for zero.
inline Term plus(const Term& a, const Term& b) { return !a ? b : !b ? a : map(Op::Add, {a, b}); }
/// The least n for which an index in the term has axis / n or axis % n, and n divides the extent.
std::optional<int64_t> block_size(const Term& term, const Expr& axis);
/// The reduction as two nested folds: over blocks, and over the `size` elements of a block.
Term in_blocks(const Plain& plain, int64_t size);
/// The body, and the identity of `op` where `exists` is false. A product is masked in each factor,
/// so that it is still recognised as a matrix product.
Term masked(Op op, const Term& body, const Term& exists);
/// The member of a loop along `axis`, with another body and the same repair.
Term with_body(const Term& old, const Term& body, const Expr& axis);

/// The axis as a mixed-radix number, whose digits the term's indices take out of it by division.
/// They are new axes, with ids from `fresh` up and the most significant first.
std::vector<Expr> digits_of(const Term& term, const Expr& axis, int fresh);
/// The term with `digits` in place of `axis`, and the reverse.
Term with_digits(const Term& term, const Expr& axis, const std::vector<Expr>& digits);
Term without_digits(const Term& term, const Expr& axis, const std::vector<Expr>& digits);

/// The folds in a term that no other fold in it encloses.
std::vector<Term> outer_folds(const Term& term);
/// The comparisons in the loop's bodies that vary along it.
std::vector<Term> comparisons(const Loop& loop);
/// Whether every member's body is its identity where `condition` has the value `truth`.
bool masks_every_body(const Loop& loop, const Term& condition, bool truth);
/// The comparisons that shrink made the loop's end from, and the value of each before that end.
std::map<Hash, bool> end_masks(const Loop& loop);

}  // namespace snell
