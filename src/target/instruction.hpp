// A matrix instruction whose operands and sums are all in a warp's registers. It is a row in a
// target's table, and carries its own layouts: the core knows none of them by name.
#pragma once

#include <string_view>
#include <vector>

#include "snell/dtype.hpp"

namespace snell {

/// A place in a small matrix.
struct Cell {
  int row = 0, column = 0;
  bool operator==(const Cell&) const = default;
};

/// Which element of a small matrix each register of each lane holds. Every bit that is set in the
/// lane's number and in the register's number moves the element by that bit's step.
struct FragmentLayout {
  std::vector<Cell> lane_steps, register_steps;

  int registers() const { return 1 << register_steps.size(); }
  Cell cell(int lane, int number) const {
    Cell sum;
    for (const auto& [steps, bits] : {std::pair(&lane_steps, lane), {&register_steps, number}}) {
      for (size_t bit = 0; bit < steps->size(); bit++) {
        if ((bits >> bit & 1) != 0)
          sum = {sum.row + (*steps)[bit].row, sum.column + (*steps)[bit].column};
      }
    }
    return sum;
  }
};

/// sums[rows, columns] += left[rows, depth] · right[columns, depth]ᵀ
struct Instruction {
  /// The prelude's. It takes the registers of left, right and sums, and returns the new sums as
  /// the array `at`. A register of an operand that is narrower than 32 bits is a u32, which holds
  /// neighbours along the depth, and which the prelude's `join_TYPE` makes of them.
  std::string_view function;
  DType operand, sum;
  int rows, columns, depth;
  FragmentLayout left, right, sums;
  double rate;  ///< Multiply-adds in a cycle on a unit.

  /// How many elements of an operand one register holds.
  int packing() const { return size_of(operand) < 4 ? 4 / static_cast<int>(size_of(operand)) : 1; }
};

}  // namespace snell
