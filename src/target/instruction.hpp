// A matrix instruction is a row in a target's table. The row says where the operands must lie and
// which thread holds which sum, so the core knows no instruction by name.
#pragma once

#include <string>

#include "snell/dtype.hpp"

namespace snell {

/// sums[rows, columns] += left[rows, depth] · right[columns, depth]ᵀ, with both operands in shared
/// memory.
struct Instruction {
  /// How a warp holds the sums along the rows or the columns. From the most significant digit of
  /// the position down: a register, a lane, and a register again. The columns take the low digits
  /// of a lane's number.
  struct Side {
    int registers = 1, lanes = 1, vector = 1;
  };
  /// What one call computes: a warp's whole tile of sums, for `depth` elements.
  struct Call {
    int rows, columns;
    bool left_in_registers, left_transposed, right_transposed;
    /// Whether an f32 operand must be cut short to TF32, and not rounded.
    bool left_truncated, right_truncated;
  };

  /// How deep a left operand is unpacked at a time.
  static constexpr int unpacked_depth = 64;

  std::string_view name;
  DType operand, sum;
  int depth;
  Side rows, columns;
  double rate;  ///< Multiply-adds in a cycle on a unit.
  /// Returns the source of `function(sums, accumulates, right, left...)`. An operand is the
  /// prelude's `tile(address, first row or column, first depth, pitch)`, or words from its
  /// `pair_TYPE`.
  std::string (*define)(const Instruction& row, const std::string& function, const Call& call);

  /// Whether operands lie in swizzled panels (see `Rings`). If not, they lie in padded rows.
  bool swizzles = false;
  bool transposes = false;       ///< Whether an operand may be contiguous across its depth.
  bool takes_registers = false;  ///< Whether the left one may be in registers, laid out like sums.
  bool is_asynchronous = false;  ///< Whether it runs on until it is waited for.
  int warps = 1;                 ///< That issue it together, each for its own rows.
  int longest_sum = 0;  ///< If it adds less exactly than `sum`: how many products a sum may take.
};

}  // namespace snell
