// Operands whose tiles can be copied to shared memory as they are, 16 bytes at a time.
#pragma once

#include "algebra/term.hpp"

namespace snell {

/// An access at along + stride · across + rest, which a copy engine can follow. Or one that is
/// gathered: each 16 bytes along it have an address of their own, or are zeros.
struct Window {
  Term access;         ///< A load or a store, with a flat index.
  Expr along, across;  ///< Axes.
  Expr stride, rest;   ///< In elements, and aligned. Not if it is gathered.
  bool gathered = false;
  Term condition;  ///< If there are zeros: where there are none.
};

/// The elements in 16 bytes.
inline int unit_of(DType type) { return 16 / static_cast<int>(size_of(type)); }

/// Never a gathered one. `type` is that of the elements in memory.
std::optional<Window> as_window(const Term& access, DType type, const Expr& a, const Expr& b);
/// The window that an operand is, if it only widens or masks a load of this type.
std::optional<Window> operand_window(const Term& operand, DType type, const Expr& own,
                                     const Expr& depth);

}  // namespace snell
