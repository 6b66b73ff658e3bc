// Tensors made from nothing, random numbers, and changes of type.
#pragma once

#include "snell/ops/arguments.hpp"

namespace snell {

/// By default the type is bool, i64 or f32, according to the value.
Tensor full(const Graph& graph, const Shape& shape, const TensorLike& value,
            std::optional<DType> type = {});
Tensor zeros(const Graph& graph, const Shape& shape, DType type = DType::F32);
Tensor ones(const Graph& graph, const Shape& shape, DType type = DType::F32);
Tensor full_like(const Tensor& x, const TensorLike& value);
Tensor zeros_like(const Tensor& x);
Tensor ones_like(const Tensor& x);
Tensor arange(const Graph& graph, const Dim& end, DType type = DType::I64);
Tensor arange(const Graph& graph, const Dim& start, const Dim& end, int64_t step = 1,
              DType type = DType::I64);
/// `steps` evenly spaced values, both ends included.
Tensor linspace(const Graph& graph, double start, double end, const Dim& steps,
                DType type = DType::F32);
Tensor eye(const Graph& graph, const Dim& rows, const Dim& columns, DType type = DType::F32);

/// Uniform f32 strictly between 0 and 1. An element depends only on its row-major position, `seed`
/// and `counter`, which are integer tensors of one element. Advance the counter for each draw.
Tensor rand(const Shape& shape, const Tensor& seed, const Tensor& counter);
/// Standard normal f32, drawn likewise.
Tensor randn(const Shape& shape, const Tensor& seed, const Tensor& counter);
/// Uniform i64 from `low` up to but not including `high`.
Tensor randint(int64_t low, int64_t high, const Shape& shape, const Tensor& seed,
               const Tensor& counter);
/// The numbers below `count`, as i64 in a random order.
Tensor randperm(const Dim& count, const Tensor& seed, const Tensor& counter);
/// 1 with the given probabilities, else 0.
Tensor bernoulli(const Tensor& probabilities, const Tensor& seed, const Tensor& counter);
/// Zeroes each element with probability `p`, and divides the others by 1 - p.
Tensor dropout(const Tensor& x, double p, const Tensor& seed, const Tensor& counter);

// Types.

/// A cast to F16 or BF16 that is cast up again, by `to` or by promotion, does round.
Tensor to(const Tensor& x, DType type);
/// A float of under 32 bits as F32, for arithmetic; any other type as it is. Unlike `to`, it lets
/// the compiler skip the rounding of a half that is never stored.
Tensor widen(const Tensor& x);
/// The same bits as another type of the same size.
Tensor bitcast(const Tensor& x, DType type);
Tensor detach(const Tensor& x);

}  // namespace snell
