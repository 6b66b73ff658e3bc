// Attention, and the blocks of a transformer. Sequences are [..., tokens, width].
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "snell/nn/layers.hpp"

namespace snell::nn {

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

/// Each is [..., key heads, length, head size], of any float type.
struct KeysValues {
  Tensor keys, values;
};

/// Memory for keys and values that lasts between runs, and that programs may share.
struct KVCache {
  KVCache(const std::vector<int64_t>& shape, const Device& device, DType type = DType::F32);
  /// The two buffers as states of `graph`, named after `name`.
  KeysValues states(Graph graph, const std::string& name) const;

  Buffer keys, values;
};

/// Where the tokens of self-attention are, and what each of them sees.
struct Context {
  /// Integers [tokens]. By default 0, 1, 2 and so on.
  Tensor positions;
  /// Broadcast to [..., heads, tokens, keys]: bools that say what is seen, or floats to add to the
  /// scores.
  Tensor mask;
  /// A token sees no later position.
  bool is_causal = false;
  /// States. Each token's key and value are written at its position, as the states' update, and it
  /// then sees the cache up to there: attention over a cache is always causal.
  std::optional<KeysValues> cache;
};

/// Keys and values may have fewer heads than queries: their weights' shapes say how many.
struct Attention {
  Linear query, key, value, output;
  int64_t heads = 1;
  /// For self-attention.
  std::optional<RotaryEmbedding> rotary;
  /// For causal self-attention: a token sees only this many positions, its own included.
  std::optional<int64_t> window;
  /// By default 1 / sqrt(head size).
  std::optional<double> scale;

  /// From the parameters of a torch.nn.MultiheadAttention.
  static Attention multihead(const Parameters& p, int64_t width, int64_t heads,
                             bool has_bias = true);

  /// Self-attention.
  Tensor operator()(const Tensor& x, const Context& context = {}) const;
  /// What `cross` needs of the other sequence. A decoder computes it once for all of its steps.
  KeysValues keys_values(const Tensor& source) const;
  Tensor cross(const Tensor& x, const KeysValues& memory, const Tensor& mask = {}) const;
};

/// The other arguments of torch.nn.TransformerEncoderLayer and TransformerDecoderLayer.
struct TransformerOptions {
  int64_t feedforward = 2048;
  Module activation = relu;
  double eps = 1e-5;
  bool norm_first = false;
  bool has_bias = true;
};

/// Self-attention, perhaps cross-attention, and an MLP, each with a residual and a norm.
struct TransformerBlock {
  Module attention_norm;
  Attention attention;
  Module cross_norm;
  std::optional<Attention> cross_attention;
  Module mlp_norm;
  Module mlp;
  /// x + f(norm(x)), in place of norm(x + f(x)).
  bool norm_first = true;

  /// From the parameters of torch.nn's two layers.
  static TransformerBlock encoder(const Parameters& p, int64_t width, int64_t heads,
                                  const TransformerOptions& options = {});
  static TransformerBlock decoder(const Parameters& p, int64_t width, int64_t heads,
                                  const TransformerOptions& options = {});

  /// `memory` comes from the cross-attention's keys_values(), and is given only if there is one.
  Tensor operator()(const Tensor& x, const Context& context = {},
                    const std::optional<KeysValues>& memory = {},
                    const Tensor& memory_mask = {}) const;
};

}  // namespace snell::nn
