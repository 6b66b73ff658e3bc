// Products, norms, losses and attention. An optional tensor is left undefined: `{}`.
#pragma once

#include "snell/ops/arguments.hpp"

namespace snell {

Tensor matmul(const Tensor& a, const Tensor& b);
/// Contracts the operands from left to right.
Tensor einsum(std::string_view equation, const std::vector<Tensor>& operands);
/// `weight` is [out, in].
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});
/// By default `eps` is the machine epsilon of f32, or of f64 for f64.
Tensor rms_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {},
                std::optional<double> eps = {});
Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {},
                  const Tensor& bias = {}, double eps = 1e-5);
/// These three take [batch, channels, ...], and the other tensors have an element for each channel.
/// Without `mean` and `var`, the batch's own are used.
Tensor batch_norm(const Tensor& x, const Tensor& mean, const Tensor& var, const Tensor& weight = {},
                  const Tensor& bias = {}, double eps = 1e-5);
Tensor group_norm(const Tensor& x, const Dim& groups, const Tensor& weight = {},
                  const Tensor& bias = {}, double eps = 1e-5);
Tensor instance_norm(const Tensor& x, const Tensor& weight = {}, const Tensor& bias = {},
                     double eps = 1e-5);
/// Divides by the vector norm, or by `eps` if that is greater.
Tensor normalize(const Tensor& x, double order = 2, int axis = 1, double eps = 1e-12);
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
