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
  bool is_truncated = false;  ///< An f32 that TF32 instructions take as it lies, with no rounding.
};

/// How many elements of this type fit in 16 bytes.
inline int unit_of(DType type) { return 16 / static_cast<int>(size_of(type)); }

/// Whether each run of `width` elements along the axis is adjacent and aligned in memory, and is
/// masked as a whole or not at all.
bool moves_in_runs(const Expr& index, const Term& condition, const Expr& along, int width);

/// An f32 with only the bits that a TF32 instruction reads.
Term truncated_to_tf32(const Term& x);
Term rounded_to_tf32(const Term& x);

/// An operand that is zero where a condition is false. The condition is null if there is none.
struct Masked {
  Term condition, value;
};
Masked as_masked(const Term& operand);
inline Term with_mask(const Term& condition, const Term& value) {
  return condition ? map(Op::Select, {condition, value, number(value->type, 0)}) : value;
}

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
