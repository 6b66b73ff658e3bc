// Sums of products, as matrix instructions see them.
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

/// An access at along + stride · across + rest, whose tiles a copy engine can move.
struct Window {
  int param;
  Expr along, across;  ///< Axes.
  Expr stride, rest;   ///< In elements, and multiples of `window_alignment`.
};
inline constexpr int window_alignment = 8;

/// `access` is a load or a store with a flat index.
std::optional<Window> as_window(const Term& access, const Expr& a, const Expr& b);
/// The window that an operand is, if it only widens a load of this type.
std::optional<Window> operand_window(const Term& operand, DType type, const Expr& own,
                                     const Expr& depth);

/// pack: the forms of `form` that use matrix instructions on operands of this type. An operand that
/// is no window is stored as one by an earlier stage, or is computed in registers.
std::vector<Form> matrix_forms(const Form& form, DType type);

}  // namespace snell
