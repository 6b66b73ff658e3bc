// Rotary embeddings, attention, and the block around it.
#include "snell/nn/transformer.hpp"

#include <cmath>
#include <utility>

namespace snell::nn {
namespace {

void check_positions(const std::string& module, const Tensor& x, const Tensor& positions) {
  if (x.dim() < 2 || positions.shape() != Shape{x.size(-2)}) {
    throw Error(module + ": the positions " + to_string(positions.shape()) +
                " are not one for each token of " + to_string(x.shape()));
  }
}

/// [..., tokens, heads * size] becomes [..., heads, tokens, size].
Tensor split_heads(const Tensor& x, const Dim& size) {
  if (x.size(-1) % size != 0) {
    throw Error("Attention: cannot cut " + to_string(x.shape()) + " into heads of size " +
                size.str());
  }
  return transpose(unflatten(x, -1, {-1, size}), -2, -3);
}

Dim head_size(const Attention& attention) {
  const Dim features = attention.query.weight.size(0);
  if (attention.heads < 1 || features % attention.heads != 0) {
    throw Error("Attention: cannot cut " + features.str() + " features into " +
                std::to_string(attention.heads) + " heads");
  }
  return features / attention.heads;
}

/// Writes `entries` into the state `cache`, and returns all that it then holds.
Tensor remember(const Tensor& cache, const Tensor& positions, const Tensor& entries) {
  const Tensor next = index_copy(cache, -2, positions, to(entries, cache.dtype()));
  cache.graph().update(cache, next);
  return next;
}

/// [tokens, places]: which of the places each token sees.
Tensor visible(const Tensor& positions, const Tensor& places, std::optional<int64_t> window) {
  const Tensor own = unsqueeze(positions, -1);
  const Tensor so_far = places < own + 1;
  return window && *window < INT32_MAX ? so_far & (own - *window < places) : so_far;
}

/// `mask`, which also hides what is not `seen`.
Tensor within(const Tensor& mask, const Tensor& seen) {
  if (!mask.defined()) return seen;
  return is_float(mask.dtype()) ? where(seen, mask, -INFINITY) : seen & mask;
}

Tensor attend(const Attention& attention, const Tensor& queries, const KeysValues& source,
              const Tensor& mask) {
  const Tensor keys = to(source.keys, queries.dtype());
  const Tensor values = to(source.values, queries.dtype());
  const Tensor mixed =
      scaled_dot_product_attention(queries, keys, values, {.mask = mask, .scale = attention.scale});
  return attention.output(flatten(transpose(mixed, -2, -3), -2));
}

LayerNorm layer_norm_of(const Parameters& p, int64_t width, const TransformerOptions& options) {
  return {p, width, options.eps, options.has_bias};
}

}  // namespace

std::vector<float> rotary_frequencies(int64_t size, double base) {
  std::vector<float> frequencies;
  // Rounded at each step as in transformers, since positions magnify the last bit.
  for (int64_t pair = 0; pair < size / 2; pair++) {
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(size);
    frequencies.push_back(1 / std::pow(static_cast<float>(base), exponent));
  }
  return frequencies;
}

Tensor RotaryEmbedding::operator()(const Tensor& x, const Tensor& positions) const {
  check_positions("RotaryEmbedding", x, positions);
  const Dim pairs = numel(frequencies.shape());
  const Dim rest = x.size(-1) - 2 * pairs;
  if (frequencies.dim() != 1 || rest.min() < 0) {
    throw Error("RotaryEmbedding: the frequencies " + to_string(frequencies.shape()) +
                " do not suit " + to_string(x.shape()));
  }
  const DType type = x.dtype() == DType::F64 ? DType::F64 : DType::F32;
  // A pair's two members lie along an axis of their own, where a flip exchanges them.
  const int member_axis = interleaved ? -1 : -2;
  const Tensor members = unflatten(to(narrow(x, -1, 0, 2 * pairs), type), -1,
                                   interleaved ? Shape{pairs, 2} : Shape{2, pairs});
  const Tensor signs =
      reshape(arange(x.graph(), -1, 2, 2, type), interleaved ? Shape{2} : Shape{2, 1});
  const Tensor angles = unsqueeze(unsqueeze(to(positions, type), -1) * frequencies, member_axis);
  const Tensor straight = members * cos(angles);
  Tensor turned = straight + flip(members, member_axis) * sin(angles) * signs;
  if (scale != 1) turned = turned * scale;
  return cat({to(flatten(turned, -2), x.dtype()), narrow(x, -1, 2 * pairs, rest)}, -1);
}

KVCache::KVCache(const std::vector<int64_t>& shape, const Device& device, DType type)
    : keys(type, shape, device), values(type, shape, device) {}

KeysValues KVCache::states(Graph graph, const std::string& name) const {
  return {graph.state(name + ".keys", keys), graph.state(name + ".values", values)};
}

Attention Attention::multihead(const Parameters& p, int64_t width, int64_t heads, bool has_bias) {
  const Tensor weights = p.get("in_proj_weight", {3 * width, width});
  const Tensor biases = has_bias ? p.get("in_proj_bias", {3 * width}) : Tensor();
  const auto third = [&](int64_t which) {
    return Linear{narrow(weights, 0, which * width, width),
                  has_bias ? narrow(biases, 0, which * width, width) : Tensor()};
  };
  return {third(0), third(1), third(2), {p / "out_proj", width, width, has_bias}, heads};
}

Tensor Attention::operator()(const Tensor& x, const Context& context) const {
  const Tensor& given = context.positions;
  const DType type = !given.defined() || given.dtype() == DType::I32 ? DType::I32 : DType::I64;
  const Tensor positions = given.defined() ? to(given, type) : arange(x.graph(), x.size(-2), type);
  check_positions("Attention", x, positions);
  const bool is_causal = context.is_causal || context.cache;
  if (window && *window < 1) throw Error("Attention: the window is " + std::to_string(*window));
  if (window && !is_causal) throw Error("Attention: a window needs causal attention");

  Tensor queries = split_heads(query(x), head_size(*this));
  KeysValues source = keys_values(x);
  if (rotary) {
    queries = (*rotary)(queries, positions);
    source.keys = (*rotary)(source.keys, positions);
  }
  Tensor places = positions;
  if (context.cache) {
    source = {remember(context.cache->keys, positions, source.keys),
              remember(context.cache->values, positions, source.values)};
    places = arange(x.graph(), source.keys.size(-2), type);
  }
  return attend(
      *this, queries, source,
      is_causal ? within(context.mask, visible(positions, places, window)) : context.mask);
}

KeysValues Attention::keys_values(const Tensor& source) const {
  const Dim size = head_size(*this);
  return {split_heads(key(source), size), split_heads(value(source), size)};
}

Tensor Attention::cross(const Tensor& x, const KeysValues& memory, const Tensor& mask) const {
  if (rotary || window) throw Error("Attention: cross-attention has no rotation and no window");
  return attend(*this, split_heads(query(x), head_size(*this)), memory, mask);
}

TransformerBlock TransformerBlock::encoder(const Parameters& p, int64_t width, int64_t heads,
                                           const TransformerOptions& options) {
  return {.attention_norm = layer_norm_of(p / "norm1", width, options),
          .attention = Attention::multihead(p / "self_attn", width, heads, options.has_bias),
          .mlp_norm = layer_norm_of(p / "norm2", width, options),
          .mlp = MLP{{p / "linear1", width, options.feedforward, options.has_bias},
                     {p / "linear2", options.feedforward, width, options.has_bias},
                     options.activation},
          .norm_first = options.norm_first};
}

TransformerBlock TransformerBlock::decoder(const Parameters& p, int64_t width, int64_t heads,
                                           const TransformerOptions& options) {
  TransformerBlock block = encoder(p, width, heads, options);
  // PyTorch numbers the norms in the order of their use.
  block.cross_norm = std::exchange(block.mlp_norm, layer_norm_of(p / "norm3", width, options));
  block.cross_attention =
      Attention::multihead(p / "multihead_attn", width, heads, options.has_bias);
  return block;
}

Tensor TransformerBlock::operator()(const Tensor& x, const Context& context,
                                    const std::optional<KeysValues>& memory,
                                    const Tensor& memory_mask) const {
  if (!attention_norm || !mlp_norm || !mlp || (cross_attention && !cross_norm))
    throw Error("TransformerBlock: a norm or the MLP is missing");
  if (cross_attention.has_value() != memory.has_value() || (memory_mask.defined() && !memory))
    throw Error("TransformerBlock: cross-attention and a memory need each other");
  Tensor y = x;
  const auto add = [&](const Module& norm, const Module& part) {
    y = norm_first ? y + part(norm(y)) : norm(y + part(y));
  };
  add(attention_norm, [&](const Tensor& z) { return attention(z, context); });
  if (memory)
    add(cross_norm,
        [&](const Tensor& z) { return cross_attention->cross(z, *memory, memory_mask); });
  add(mlp_norm, mlp);
  return y;
}

}  // namespace snell::nn
