// The modules of a transformer. A module is a plain struct of tensors, and calling it adds ops to
// their graph. A weight may be any expression, such as a dequantisation, and of any float type: it
// is cast to the type of the activations. An optional tensor is left undefined.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "snell/ops.hpp"

namespace snell::nn {

struct Linear {
  Tensor weight;  ///< [out, in]
  Tensor bias;    ///< [out], optional

  Tensor operator()(const Tensor& x) const;
};

struct Embedding {
  Tensor weight;  ///< [vocabulary, size]

  /// The result has the weight's type.
  Tensor operator()(const Tensor& ids) const;
};

/// Over the last axis.
struct RMSNorm {
  Tensor weight;  ///< Optional.
  double eps = 1e-6;

  Tensor operator()(const Tensor& x) const;
};

/// Over the last axis.
struct LayerNorm {
  Tensor weight;  ///< Optional.
  Tensor bias;    ///< Optional.
  double eps = 1e-5;

  Tensor operator()(const Tensor& x) const;
};

/// down(activation(gate(x)) * up(x))
struct GatedMLP {
  Linear gate, up, down;
  std::function<Tensor(const Tensor&)> activation = silu;

  Tensor operator()(const Tensor& x) const;
};

/// base^(-2i / size) for each pair i: the unscaled frequencies of a rotary embedding.
std::vector<float> rotary_frequencies(int64_t size, double base = 10000);

/// Turns pair i of a head's features by position * frequencies[i]. Features beyond the pairs are
/// left alone.
struct RotaryEmbedding {
  Tensor frequencies;        ///< f32 [pairs], in radians per position.
  double scale = 1;          ///< Multiplies the turned features.
  bool interleaved = false;  ///< Pair i is features (2i, 2i + 1), in place of (i, i + pairs).

  /// `x` is [..., tokens, head size] and `positions` is [tokens].
  Tensor operator()(const Tensor& x, const Tensor& positions) const;
};

/// Two states of a graph, each [..., key heads, context, head size] and of any float type.
struct KVCache {
  Tensor keys, values;
};

/// Causal self-attention over a cache. The numbers of heads follow from the shapes of the cache and
/// of the query's weight.
struct Attention {
  Linear query, key, value, output;
  std::optional<RotaryEmbedding> rotary;
  /// If given, a token sees only this many positions, its own included.
  std::optional<int64_t> window;
  /// By default 1 / sqrt(head size).
  std::optional<double> scale;

  /// `x` is [..., tokens, size] and `positions` is an integer tensor [tokens]. Writes each token's
  /// key and value into the cache at its position, as the states' update, and then lets it see the
  /// cache up to there.
  Tensor operator()(const Tensor& x, const Tensor& positions, const KVCache& cache) const;
};

}  // namespace snell::nn
