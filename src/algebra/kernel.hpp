// A kernel's root is a Group of Stores, the first of them to parameter 0. Each store runs for every
// value of its free axes.
#pragma once

#include "algebra/term.hpp"
#include "target/target.hpp"

namespace snell {

struct Param {
  DType type;
  Shape shape;
  bool constant = false;  ///< Whether its contents are the same in every run, as weights are.
};

/// What the operands of matrix products may be rounded to.
struct OperandType {
  DType type;
  std::optional<bool> tf32;  ///< Whether f32 may be rounded to TF32. Empty: as the options say.
  bool operator==(const OperandType&) const = default;
};

struct Kernel {
  std::vector<Param> params;
  Term root;
  std::optional<OperandType> operands;  ///< Empty without products.
  Hash hash = 0;  ///< Its name: kernels that differ only in which tensors they use are one kernel.
};

/// The instruction whose type the kernel's operands may be rounded to, or null.
const Instruction* permitted_instruction(const Kernel& kernel, const Target& target);

/// Gives parameter i the number `numbers[i]`.
Term renumber_params(const Term& root, const std::vector<int>& numbers);
/// Gives every load and store one index, its offset. This undoes reshapes.
Term flatten_indices(const std::vector<Param>& params, const Term& root);
double typical_elements(const Param& param);
double typical_bytes(const Param& param);

}  // namespace snell
