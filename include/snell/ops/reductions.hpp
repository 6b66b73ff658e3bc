// Reductions, scans and sorting. Sums and products of integers and bools are i64.
#pragma once

#include "snell/ops/arguments.hpp"

namespace snell {

Tensor sum(const Tensor& x, const AxisList& axes = {}, bool keepdim = false);
Tensor prod(const Tensor& x, const AxisList& axes = {}, bool keepdim = false);
Tensor mean(const Tensor& x, const AxisList& axes = {}, bool keepdim = false);
/// Divides by the count less `correction`.
Tensor var(const Tensor& x, const AxisList& axes = {}, double correction = 1, bool keepdim = false);
/// PyTorch's `std`, a name that C++ has taken.
Tensor stddev(const Tensor& x, const AxisList& axes = {}, double correction = 1,
              bool keepdim = false);
/// `order` may be 0, negative or infinite.
Tensor vector_norm(const Tensor& x, double order = 2, const AxisList& axes = {},
                   bool keepdim = false);
Tensor amax(const Tensor& x, const AxisList& axes = {}, bool keepdim = false);
Tensor amin(const Tensor& x, const AxisList& axes = {}, bool keepdim = false);
/// The first index of the greatest value, or of a NaN. With no axis, into the flattened tensor.
Tensor argmax(const Tensor& x, std::optional<int> axis = {}, bool keepdim = false);
Tensor argmin(const Tensor& x, std::optional<int> axis = {}, bool keepdim = false);
ValuesAndIndices max(const Tensor& x, int axis, bool keepdim = false);
ValuesAndIndices min(const Tensor& x, int axis, bool keepdim = false);
Tensor any(const Tensor& x, const AxisList& axes = {}, bool keepdim = false);
Tensor all(const Tensor& x, const AxisList& axes = {}, bool keepdim = false);
/// `type`, if given, is the type in which to add, and the result's.
Tensor cumsum(const Tensor& x, int axis, std::optional<DType> type = {});
Tensor cumprod(const Tensor& x, int axis, std::optional<DType> type = {});
/// Of equal values, the last is picked.
ValuesAndIndices cummax(const Tensor& x, int axis);
ValuesAndIndices cummin(const Tensor& x, int axis);
Tensor logcumsumexp(const Tensor& x, int axis);
Tensor logsumexp(const Tensor& x, const AxisList& axes, bool keepdim = false);
Tensor softmax(const Tensor& x, int axis);
Tensor log_softmax(const Tensor& x, int axis);

// Sorting is stable, and counts a NaN as the greatest value. An axis has at most 2^31 elements. Its
// upper bound sets the number of passes, so give its symbols one.

ValuesAndIndices sort(const Tensor& x, int axis = -1, bool descending = false);
Tensor argsort(const Tensor& x, int axis = -1, bool descending = false);
/// In order.
ValuesAndIndices topk(const Tensor& x, const Dim& k, int axis = -1, bool largest = true);
/// The least value has k = 1.
ValuesAndIndices kthvalue(const Tensor& x, const Dim& k, int axis = -1, bool keepdim = false);
/// The lower of the two middle values, or a NaN if there is one.
ValuesAndIndices median(const Tensor& x, int axis = -1, bool keepdim = false);
/// For each value, how many along the last axis of `sorted` are less, or with `right` no greater.
/// `sorted` has one axis, or the leading axes of `values`.
Tensor searchsorted(const Tensor& sorted, const Tensor& values, bool right = false);

}  // namespace snell
