// A kernel's root is a Group of Stores, the first of them to parameter 0. Each store runs for every
// value of its free axes.
#pragma once

#include "algebra/term.hpp"

namespace snell {

struct Param {
  DType type;
  Shape shape;
  bool constant = false;  ///< Whether its contents are the same in every run, as weights are.
};

struct Kernel {
  std::vector<Param> params;
  Term root;
  /// The type that the operands of its matrix products may be rounded to. Empty without products.
  std::optional<DType> operands;
  Hash hash = 0;  ///< Its name: kernels that differ only in which tensors they use are one kernel.
};

/// Gives parameter i the number `numbers[i]`.
Term renumber_params(const Term& root, const std::vector<int>& numbers);
/// Gives every load and store one index, its offset. This undoes reshapes.
Term flatten_indices(const std::vector<Param>& params, const Term& root);
double typical_elements(const Param& param);
double typical_bytes(const Param& param);

}  // namespace snell
