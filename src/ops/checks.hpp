// What ops check about their arguments. `op` is the name that the user called, for the message.
#pragma once

#include "graph/node.hpp"
#include "snell/ops.hpp"

namespace snell::ops {

using Name = std::string_view;

/// "f32[rows, 64]"
std::string describe(const Tensor& x);

/// Whether a <= b is known to hold for every value of the symbols.
bool at_most(const Dim& a, const Dim& b);

/// The axis counted from the start, among the axes of `x` and `extra` more.
int checked_axis(Name op, const Tensor& x, int axis, int extra = 0);
/// The axes in sorted order, or all axes for an empty list. A scalar has none, but accepts 0 and
/// -1.
std::vector<int> checked_axes(Name op, const Tensor& x, const AxisList& list);
/// The same, and none of them can be empty.
std::vector<int> nonempty_axes(Name op, const Tensor& x, const AxisList& list);

void require_float(Name op, const Tensor& x);
/// `role` is what the tensor is to the op, such as "index".
void require_integer(Name op, Name role, const Tensor& x);
void require_bool(Name op, Name role, const Tensor& x);
void require_same_type(Name op, const Tensor& a, const Tensor& b);
void require_shape(Name op, Name role, const Tensor& x, const Shape& shape);
void require_sizes(Name op, const Shape& shape);

bool broadcasts_to(const Shape& from, const Shape& to);
std::optional<Shape> common_shape(const Shape& a, const Shape& b);

}  // namespace snell::ops
