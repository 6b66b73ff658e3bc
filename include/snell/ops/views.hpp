// Ops that rearrange elements. None moves data in a compiled program unless that is faster.
#pragma once

#include "snell/ops/arguments.hpp"

namespace snell {

/// One size may be -1.
Tensor reshape(const Tensor& x, const Shape& shape);
Tensor flatten(const Tensor& x, int first_axis = 0, int last_axis = -1);
Tensor unflatten(const Tensor& x, int axis, const Shape& sizes);
Tensor permute(const Tensor& x, const std::vector<int>& axes);
Tensor transpose(const Tensor& x, int axis0, int axis1);
Tensor movedim(const Tensor& x, int source, int destination);
Tensor unsqueeze(const Tensor& x, int axis);
/// Drops those of the axes whose size is the constant 1.
Tensor squeeze(const Tensor& x, const AxisList& axes = {});
/// A size of -1 keeps that axis as it is.
Tensor expand(const Tensor& x, const Shape& shape);
Tensor narrow(const Tensor& x, int axis, const Dim& start, const Dim& length);
/// Python's x[start:end:step] along one axis, for a positive step.
Tensor slice(const Tensor& x, int axis, const std::optional<Dim>& start,
             const std::optional<Dim>& end = {}, int64_t step = 1);
Tensor select(const Tensor& x, int axis, const Dim& index);
Tensor flip(const Tensor& x, const AxisList& axes);
Tensor roll(const Tensor& x, const Dim& shift, int axis);
/// Drops the two axes, and adds their diagonal as the last.
Tensor diagonal(const Tensor& x, int64_t offset = 0, int axis0 = 0, int axis1 = 1);
/// Square matrices with the last axis of `x` on a diagonal.
Tensor diag_embed(const Tensor& x, int64_t offset = 0);
/// The strides and the offset count elements of `x` in row-major order.
Tensor as_strided(const Tensor& x, const Shape& shape, const std::vector<Dim>& strides,
                  const Dim& offset = 0);
/// Sliding windows, as a new last axis.
Tensor unfold(const Tensor& x, int axis, const Dim& size, int64_t step);
Tensor repeat_interleave(const Tensor& x, const Dim& repeats, int axis);
/// Copies of `x` side by side. The counts are for the last axes; extra ones add axes in front.
Tensor tile(const Tensor& x, const std::vector<Dim>& counts);

// Joining and cutting.

/// `widths` holds (before, after) for the last axis, then for the one before it, and so on. A
/// negative width crops.
Tensor pad(const Tensor& x, const std::vector<Dim>& widths, const TensorLike& value = 0);
enum class PadMode : uint8_t { Reflect, Replicate, Circular };
Tensor pad(const Tensor& x, const std::vector<Dim>& widths, PadMode mode);
Tensor cat(const std::vector<Tensor>& tensors, int axis = 0);
Tensor stack(const std::vector<Tensor>& tensors, int axis = 0);
std::vector<Tensor> split(const Tensor& x, int64_t size, int axis = 0);
std::vector<Tensor> split_with_sizes(const Tensor& x, const Shape& sizes, int axis = 0);
std::vector<Tensor> chunk(const Tensor& x, int64_t chunks, int axis = 0);
std::vector<Tensor> unbind(const Tensor& x, int axis = 0);
/// `x` with `source` in place of slice(x, axis, start, end, step).
Tensor slice_scatter(const Tensor& x, const Tensor& source, int axis,
                     const std::optional<Dim>& start, const std::optional<Dim>& end = {},
                     int64_t step = 1);

}  // namespace snell
