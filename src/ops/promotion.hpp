// Bringing an op's arguments to one shape and one type, by PyTorch's rules.
#pragma once

#include "ops/primitives.hpp"

namespace snell::ops {

/// The smallest type that stands for both.
DType promote(Name op, DType a, DType b);

/// The type that an argument has by itself: a number's is bool, i64 or f32.
DType own_type(const TensorLike& x);

/// What the arguments of an elementwise op have in common.
struct Common {
  Common(Name op, const std::vector<TensorLike>& arguments);
  /// The argument as a tensor of the common shape.
  Tensor as(const TensorLike& x, DType wanted) const;
  Tensor operator()(const TensorLike& x) const { return as(x, type); }

  Graph graph;
  Shape shape;
  DType type;
};

/// A value to put into a tensor of `type`. Refuses a number that the type cannot hold.
Scalar fill_value(Name op, const TensorLike& number, DType type);
/// A number, a size or a 0-d tensor, everywhere in `shape`.
Tensor filled(Name op, const Graph& graph, const Shape& shape, const TensorLike& value, DType type);

/// Two arguments in the type to work in, and the type of the result.
struct Operands {
  Tensor a, b;
  DType result;
};

/// Half-precision floats are worked on as f32, so that a number beside them is not rounded first.
Operands prepare(Name op, const TensorLike& a, const TensorLike& b, bool as_floats = false);

/// PyTorch's `div` with a rounding mode: down, or else towards zero.
Tensor rounded_div(const TensorLike& a, const TensorLike& b, bool down);

}  // namespace snell::ops
