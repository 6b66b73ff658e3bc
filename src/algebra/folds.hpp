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
/// The factors of a product, however it is bracketed: (a·b)·c gives a, b and c.
std::vector<Term> factors(const Term& term);
Term product(DType type, std::span<const Term> factors);
/// The least n for which an index in the term has axis / n or axis % n, and n divides the extent.
std::optional<int64_t> block_size(const Term& term, const Expr& axis);
/// The reduction as two nested folds: over blocks, and over the `size` elements of a block.
Term in_blocks(const Plain& plain, int64_t size);
/// The folds in a term that no other fold in it encloses.
std::vector<Term> outer_folds(const Term& term);
/// The comparisons that shrink made the loop's end from, and the value of each before that end.
std::map<Hash, bool> end_masks(const Loop& loop);

}  // namespace snell
