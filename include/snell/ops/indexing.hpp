// Indexing, with indices of any integer type. One that is negative or too large makes the run
// throw. Writes to the same place happen in the order of their indices.
#pragma once

#include "snell/ops/arguments.hpp"

namespace snell {

Tensor gather(const Tensor& x, int axis, const Tensor& index);
Tensor index_select(const Tensor& x, int axis, const Tensor& index);
Tensor embedding(const Tensor& ids, const Tensor& weight);
Tensor scatter(const Tensor& x, int axis, const Tensor& index, const TensorLike& source);
Tensor scatter_add(const Tensor& x, int axis, const Tensor& index, const TensorLike& source);
/// `reduction` is "sum", "prod", "mean", "amax" or "amin". Without `include_self`, an element of
/// `x` counts only if nothing is written to it.
Tensor scatter_reduce(const Tensor& x, int axis, const Tensor& index, const Tensor& source,
                      std::string_view reduction, bool include_self = true);
Tensor index_copy(const Tensor& x, int axis, const Tensor& index, const Tensor& source);
Tensor index_add(const Tensor& x, int axis, const Tensor& index, const Tensor& source);
Tensor index_fill(const Tensor& x, int axis, const Tensor& index, const TensorLike& value);
/// The places where `mask` holds take the elements of `source` in turn.
Tensor masked_scatter(const Tensor& x, const Tensor& mask, const Tensor& source);
/// i64, with the classes as a new last axis.
Tensor one_hot(const Tensor& ids, const Dim& classes);

// Python's x[i, :, j] is index(x, {i, {}, j}). Here alone, a negative index counts from the end.

Tensor index(const Tensor& x, const std::vector<Tensor>& indices);
/// `values` broadcasts to the shape of index(x, indices).
Tensor index_put(const Tensor& x, const std::vector<Tensor>& indices, const Tensor& values,
                 bool accumulate = false);

}  // namespace snell
