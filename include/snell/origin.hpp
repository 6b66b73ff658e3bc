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
  int axis = 0;                ///< For ops that work along an axis.
  std::string name;            ///< An input's or a state's.
  std::optional<Buffer> data;  ///< A constant's or a state's.
};

/// Its number in its graph, as Graph::str() prints it. Equal expressions are one tensor.
int64_t number_of(const Tensor& x);

/// The primitive that made it: "input", "constant", "state", "literal", "iota", "view", "detach",
/// "external", "gather", "scatter set", "scatter add", "scatter mul", "scatter max", "reduce add",
/// "reduce max", "scan add", "scan mul", "scan max", or a scalar function such as "add", "exp2",
/// "select" or "cast", whose operands have the result's shape.
Origin primitive_of(const Tensor& x);

/// Some ops leave their name on their result, where the primitives alone would hide what it means:
/// a polynomial that stands for "erf", say. The op "same" has one operand, which is the same values
/// spelled more plainly. Later releases may name more ops. The compiler reads none of this, and a
/// graph file does not keep it.
std::optional<Origin> named_op_of(const Tensor& x);
/// Returns `result`, and names it "same" with the operand `plainer`. Its gradient goes through
/// that.
Tensor same_as(const Tensor& plainer, const Tensor& result);

/// For a tensor that the primitive "view" made, and `values` of its shape: a tensor shaped like the
/// view's operand, in which each place has the sum of the values where the view reads that place.
Tensor sum_to_source(const Tensor& view, const Tensor& values);

struct Contents {
  std::vector<Tensor> tensors;  ///< By number, so each comes after its operands.
  std::map<std::string, Tensor> outputs;
  std::vector<std::pair<Tensor, Tensor>> updates;  ///< Each state or input, and its next value.
  /// What Graph::require has added: each condition, as one bool, and its message.
  std::vector<std::pair<Tensor, std::string>> checks;
};
Contents contents_of(const Graph& graph);

/// Its value when each symbol has its typical one.
int64_t typical_size(const Dim& size);

// Making one graph from another. Indices are expressions like sizes, over a variable for each axis.

/// The variables that run over the axes of a tensor of this shape.
std::vector<Dim> axes_of(const Shape& shape);

/// A view reads its operand at `index`, or has its fill value where a guard is negative. An iota's
/// one index is its value.
struct IndexMap {
  std::vector<Dim> index, guards;
};
/// The map of a view or an iota at the place `at`, which has an expression for each of its axes.
IndexMap index_map_of(const Tensor& x, const std::vector<Dim>& at);

/// An empty graph that has the same symbols.
Graph with_symbols_of(const Graph& graph);
/// The primitive that made `x`, in `graph`, with another shape and other operands. A view or an
/// iota takes `map`, over `axes_of(shape)`. Nothing checks that it stays within the operand.
Tensor remake(const Graph& graph, const Tensor& x, const Shape& shape,
              const std::vector<Tensor>& operands, const IndexMap& map = {});
/// Any view of `x`, with zeros where a guard is negative. Nothing checks this map either.
Tensor view_of(const Tensor& x, const Shape& shape, const IndexMap& map);

}  // namespace snell
