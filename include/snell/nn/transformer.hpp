// Attention, and the blocks of a transformer. Sequences are [..., tokens, width].
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "snell/nn/layers.hpp"

namespace snell::nn {

/// base^(-2i / size) for each pair i: the unscaled frequencies of a rotary embedding.
std::vector<float> rotary_frequencies(int64_t size, double base = 10000);

/// A rotary embedding at given positions.
struct Rotation {
  /// Each [tokens, 2, pairs]. The sines for the first feature of a pair are negated.
  Tensor cosines, sines;
  bool interleaved = false;  ///< As in RotaryEmbedding.

  /// `x` is [..., tokens, head size]. The result has the first features of all the pairs, then the
  /// second, then those that do not turn. Any order serves attention, if queries and keys share it.
  Tensor operator()(const Tensor& x) const;
};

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

/// Writes `entries` into the state `cache` at `positions`, and returns all that it then holds.
Tensor write_to_cache(const Tensor& cache, const Tensor& positions, const Tensor& entries);

/// Whether a query at the first position sees a key at the second. The two are broadcast.
Tensor causal_mask(const Tensor& query, const Tensor& key, std::optional<int64_t> window = {});

/// A cache with a layout of its own, such as pages, and the attention that reads it.
struct CustomCache {
  /// Each takes [..., key heads, tokens, head size], and returns what `attend` is to read.
  Module add_keys, add_values;
  /// From queries [..., heads, tokens, head size] to [..., tokens, heads * head size].
  std::function<Tensor(const Tensor& queries, const KeysValues& cached)> attend;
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
  /// In place of the attention's `rotary`, for angles that come from a table.
  std::optional<Rotation> rotation;
  /// In place of `mask`, `is_causal` and `cache`, and of the attention's `window` and `scale`.
  std::optional<CustomCache> custom_cache;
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
  /// Optional. They apply to each head, before the rotation.
  Module query_norm, key_norm;
  /// By default, the rows of the query's weight over `heads`.
  std::optional<int64_t> head_size;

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
/// Snell's language models are made of it too.
struct TransformerBlock {
  Module attention_norm;
  Attention attention;
  Module cross_norm;
  std::optional<Attention> cross_attention;
  Module mlp_norm;
  Module mlp;
  /// x + f(norm(x)), in place of norm(x + f(x)).
  bool norm_first = true;
  /// Optional. They apply to a part's result before it is added to x, as in Gemma.
  Module after_attention_norm, after_mlp_norm;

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
