// Words that hold two halves, as a matrix instruction takes its operands.
#pragma once

#include "algebra/term.hpp"

namespace snell {

/// a·b + c for both halves of the words, each with one rounding. `type` is that of the halves.
inline Term multiply_add_pairs(DType type, const Term& a, const Term& b, const Term& c) {
  return map(type == DType::F16 ? Op::MultiplyAddF16s : Op::MultiplyAddBF16s, {a, b, c});
}

/// The f32 rounded to `type`, in both halves.
inline Term in_both_halves(DType type, const Term& x) {
  return map(type == DType::F16 ? Op::TwoF16s : Op::TwoBF16s, {x});
}

/// As an f32: the word's low half at the even places of the axis, and its high half at the odd
/// ones.
inline Term half_of(DType type, const Term& word, const Expr& axis) {
  const Term lowered = map(Op::ShiftRight, {word, cast(DType::U32, index_term(axis % 2 * 16))});
  return cast(DType::F32, cast(type, cast(DType::U16, lowered), Op::Bitcast));
}

/// The word for which the term is `half_of(type, word, axis)`, or null.
inline Term word_of(DType type, const Term& term, const Expr& axis) {
  Term word = term;
  for (const Op op : {Op::Cast, Op::Bitcast, Op::Cast, Op::ShiftRight}) {
    if (!is_map(word, op)) return nullptr;
    word = word->operands[0];
  }
  return word->type == DType::U32 && same(half_of(type, word, axis), term) ? word : nullptr;
}

}  // namespace snell
