// The tensor API. Ops take PyTorch's names and meanings: broadcasting, negative axes and type
// promotion. Each adds primitives to its operands' graph, and throws snell::Error there and then if
// the shapes or types do not suit it for every value of the symbols.
#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include "snell/graph.hpp"

namespace snell {

/// An argument that may be a tensor, a C++ number or a size. As in PyTorch, a number changes a
/// result's type only if it is of a higher kind (bool, integer, float) than the tensors beside it.
/// At least one argument of an op must be a tensor.
struct TensorLike {
  TensorLike(Tensor tensor) : value(std::move(tensor)) {}
  TensorLike(Dim size) : value(std::move(size)) {}
  template <class T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0>
  TensorLike(T number) {
    using Integer = std::conditional_t<std::is_same_v<T, bool>, bool, int64_t>;
    value = static_cast<std::conditional_t<std::is_floating_point_v<T>, double, Integer>>(number);
  }

  std::variant<bool, int64_t, double, Dim, Tensor> value;
};

/// One axis, several, or (when empty) all of them.
struct AxisList {
  AxisList() = default;
  AxisList(int axis) : axes{axis} {}
  AxisList(std::initializer_list<int> list) : axes(list) {}
  AxisList(std::vector<int> list) : axes(std::move(list)) {}

  std::vector<int> axes;
};

// Creation.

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

/// Uniform f32 strictly between 0 and 1. An element depends only on its row-major position, `seed`
/// and `counter`, which are integer tensors of one element. Advance the counter for each draw.
Tensor rand(const Shape& shape, const Tensor& seed, const Tensor& counter);
/// Standard normal f32, drawn likewise.
Tensor randn(const Shape& shape, const Tensor& seed, const Tensor& counter);

// Types.

Tensor to(const Tensor& x, DType type);
/// The same bits as another type of the same size.
Tensor bitcast(const Tensor& x, DType type);
Tensor detach(const Tensor& x);

// Arithmetic.

Tensor operator+(const TensorLike& a, const TensorLike& b);
Tensor operator-(const TensorLike& a, const TensorLike& b);
Tensor operator*(const TensorLike& a, const TensorLike& b);
/// True division: integers give f32.
Tensor operator/(const TensorLike& a, const TensorLike& b);
/// The same as `remainder`.
Tensor operator%(const TensorLike& a, const TensorLike& b);
Tensor operator-(const Tensor& x);
Tensor neg(const Tensor& x);
Tensor abs(const Tensor& x);
Tensor floor_divide(const TensorLike& a, const TensorLike& b);
/// Takes the sign of `b`.
Tensor remainder(const TensorLike& a, const TensorLike& b);
/// Takes the sign of `a`.
Tensor fmod(const TensorLike& a, const TensorLike& b);
Tensor pow(const TensorLike& base, const TensorLike& exponent);
Tensor maximum(const TensorLike& a, const TensorLike& b);
Tensor minimum(const TensorLike& a, const TensorLike& b);
Tensor clamp(const Tensor& x, const std::optional<TensorLike>& min,
             const std::optional<TensorLike>& max = {});
Tensor floor(const Tensor& x);
Tensor ceil(const Tensor& x);
/// Ties go to the even number.
Tensor round(const Tensor& x);

// Functions of real numbers. Integers give f32.

Tensor exp(const Tensor& x);
Tensor exp2(const Tensor& x);
Tensor log(const Tensor& x);
Tensor log2(const Tensor& x);
Tensor sin(const Tensor& x);
Tensor cos(const Tensor& x);
Tensor tanh(const Tensor& x);
Tensor sqrt(const Tensor& x);
Tensor rsqrt(const Tensor& x);
Tensor reciprocal(const Tensor& x);
Tensor sigmoid(const Tensor& x);
Tensor silu(const Tensor& x);
/// `approximate` is "none" or "tanh".
Tensor gelu(const Tensor& x, std::string_view approximate = "none");
/// Keeps an integer's type.
Tensor relu(const Tensor& x);

// Comparisons, logic and bits.

Tensor operator==(const TensorLike& a, const TensorLike& b);
Tensor operator!=(const TensorLike& a, const TensorLike& b);
Tensor operator<(const TensorLike& a, const TensorLike& b);
Tensor operator<=(const TensorLike& a, const TensorLike& b);
Tensor operator>(const TensorLike& a, const TensorLike& b);
Tensor operator>=(const TensorLike& a, const TensorLike& b);
Tensor isnan(const Tensor& x);
Tensor logical_and(const Tensor& a, const Tensor& b);
Tensor logical_or(const Tensor& a, const Tensor& b);
Tensor logical_not(const Tensor& x);
Tensor operator&(const TensorLike& a, const TensorLike& b);
Tensor operator|(const TensorLike& a, const TensorLike& b);
Tensor operator^(const TensorLike& a, const TensorLike& b);
Tensor operator~(const Tensor& x);
Tensor operator<<(const TensorLike& a, const TensorLike& b);
Tensor operator>>(const TensorLike& a, const TensorLike& b);
Tensor where(const Tensor& condition, const TensorLike& a, const TensorLike& b);
Tensor masked_fill(const Tensor& x, const Tensor& mask, const TensorLike& value);
Tensor tril(const Tensor& x, const Dim& diagonal = 0);
Tensor triu(const Tensor& x, const Dim& diagonal = 0);

// Views. None of them moves data in a compiled program unless that is faster.

/// One size may be -1.
Tensor reshape(const Tensor& x, const Shape& shape);
Tensor flatten(const Tensor& x, int first_axis = 0, int last_axis = -1);
Tensor unflatten(const Tensor& x, int axis, const Shape& sizes);
Tensor permute(const Tensor& x, const std::vector<int>& axes);
Tensor transpose(const Tensor& x, int axis0, int axis1);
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
/// Sliding windows, as a new last axis.
Tensor unfold(const Tensor& x, int axis, const Dim& size, int64_t step);
Tensor repeat_interleave(const Tensor& x, const Dim& repeats, int axis);
/// `widths` holds (before, after) for the last axis, then for the one before it, and so on. A
/// negative width crops.
Tensor pad(const Tensor& x, const std::vector<Dim>& widths, const TensorLike& value = 0);
Tensor cat(const std::vector<Tensor>& tensors, int axis = 0);
Tensor stack(const std::vector<Tensor>& tensors, int axis = 0);
std::vector<Tensor> split(const Tensor& x, int64_t size, int axis = 0);
std::vector<Tensor> split_with_sizes(const Tensor& x, const Shape& sizes, int axis = 0);
std::vector<Tensor> chunk(const Tensor& x, int64_t chunks, int axis = 0);

// Reductions and scans. Sums and products of integers and bools are i64.

Tensor sum(const Tensor& x, const AxisList& axes = {}, bool keepdim = false);
Tensor mean(const Tensor& x, const AxisList& axes = {}, bool keepdim = false);
/// Divides by the count less `correction`.
Tensor var(const Tensor& x, const AxisList& axes = {}, int correction = 1, bool keepdim = false);
Tensor amax(const Tensor& x, const AxisList& axes = {}, bool keepdim = false);
Tensor amin(const Tensor& x, const AxisList& axes = {}, bool keepdim = false);
/// The first index of the greatest value, or of a NaN. With no axis, into the flattened tensor.
Tensor argmax(const Tensor& x, std::optional<int> axis = {}, bool keepdim = false);
Tensor argmin(const Tensor& x, std::optional<int> axis = {}, bool keepdim = false);
Tensor any(const Tensor& x, const AxisList& axes = {}, bool keepdim = false);
Tensor all(const Tensor& x, const AxisList& axes = {}, bool keepdim = false);
/// `type`, if given, is the type in which to add, and the result's.
Tensor cumsum(const Tensor& x, int axis, std::optional<DType> type = {});
Tensor cumprod(const Tensor& x, int axis, std::optional<DType> type = {});
Tensor logsumexp(const Tensor& x, const AxisList& axes, bool keepdim = false);
Tensor softmax(const Tensor& x, int axis);
Tensor log_softmax(const Tensor& x, int axis);

// Indexing, with indices of any integer type. One that is negative or too large makes the run
// throw. Writes to the same place happen in the order of their indices.

Tensor gather(const Tensor& x, int axis, const Tensor& index);
Tensor index_select(const Tensor& x, int axis, const Tensor& index);
Tensor embedding(const Tensor& ids, const Tensor& weight);
Tensor scatter(const Tensor& x, int axis, const Tensor& index, const TensorLike& source);
Tensor scatter_add(const Tensor& x, int axis, const Tensor& index, const TensorLike& source);
Tensor index_copy(const Tensor& x, int axis, const Tensor& index, const Tensor& source);

// Layers. An optional tensor is left undefined: `{}`.

Tensor matmul(const Tensor& a, const Tensor& b);
/// `weight` is [out, in].
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});
/// By default `eps` is the machine epsilon of f32, or of f64 for f64.
Tensor rms_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {},
                std::optional<double> eps = {});
Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {},
                  const Tensor& bias = {}, double eps = 1e-5);
/// Classes lie along axis 1 of `logits`, and `target` holds their indices. `reduction` is "mean",
/// "sum" or "none".
Tensor cross_entropy(const Tensor& logits, const Tensor& target,
                     std::string_view reduction = "mean", int64_t ignore_index = -100);

struct AttentionOptions {
  /// Broadcast to [..., queries, keys]: bools that say what is seen, or floats to add to the
  /// scores.
  Tensor mask;
  /// Query i sees keys 0 to i.
  bool is_causal = false;
  /// By default 1 / sqrt(head size).
  std::optional<double> scale;
};

/// Tensors are [..., heads, length, head size]. Keys and values may have fewer heads, each serving
/// a group of consecutive query heads. A query that sees no key gives zeros.
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options = {});

}  // namespace snell
