// Reading a graph: how each tensor was made. Libraries that transform graphs start from here.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "snell/graph.hpp"

namespace snell {

struct Origin {
  std::string op;
  std::vector<Tensor> operands;
  int axis = 0;  ///< For those that work along one.
};

/// Its number in its graph, as Graph::str() prints it. Equal expressions are one tensor.
int64_t number_of(const Tensor& x);

/// The primitive that made it: "input", "constant", "state", "literal", "iota", "view", "detach",
/// "gather", "scatter set", "scatter add", "reduce add", "reduce max", "scan add", "scan mul",
/// "scan max", or a scalar function such as "add", "exp2", "select" or "cast", whose operands have
/// the result's shape.
Origin primitive_of(const Tensor& x);

/// Some ops leave their name on their result, where the primitives alone would hide what it means:
/// a polynomial that stands for "erf", say. The op "same" has one operand, which is the same values
/// spelled more plainly. Later releases may name more ops. The compiler reads none of this, and a
/// graph file does not keep it.
std::optional<Origin> named_op_of(const Tensor& x);

/// For a tensor that the primitive "view" made, and `values` of its shape: a tensor shaped like the
/// view's operand, in which each place has the sum of the values where the view reads that place.
Tensor sum_to_source(const Tensor& view, const Tensor& values);

}  // namespace snell
