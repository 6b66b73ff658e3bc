// Operands whose tiles can be copied to shared memory as they are, 16 bytes at a time.
#pragma once

#include "algebra/term.hpp"
#include "target/instruction.hpp"

namespace snell {

/// A tile of a load or a store. If it is strided, its offset is along + stride · across + rest, and
/// a copy engine (TMA) can move it. If it is gathered, each 16 bytes along it have an address of
/// their own, or are zeros.
struct Window {
  Term access;         ///< A load or a store, with a flat index.
  Expr along, across;  ///< The contiguous axis, and the other one.
  Expr stride, rest;   ///< In elements, aligned to 16 bytes. Unused if it is gathered.
  bool gathered = false;
  Term condition;  ///< Where this is false the elements are zeros. Null if nothing is masked.
};

/// How many elements of this type fit in 16 bytes.
inline int unit_of(DType type) { return 16 / static_cast<int>(size_of(type)); }

/// The access as a strided window over axes a and b. `type` is that of the elements in memory.
std::optional<Window> as_window(const Term& access, DType type, const Expr& a, const Expr& b);
/// An operand as a window over these axes, if it only converts or masks a load. Unless
/// `transposes`, it must be contiguous along `depth`.
std::optional<Window> operand_window(const Term& operand, const Expr& own, const Expr& depth,
                                     bool transposes);
/// The same, if the instruction can read it as it is. `own` is its row or column axis.
std::optional<Window> operand_window(const Term& operand, const Expr& own, const Expr& depth,
                                     const Instruction& instruction);

}  // namespace snell
