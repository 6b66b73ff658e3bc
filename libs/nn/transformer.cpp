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

Tensor apply_if_given(const Module& module, const Tensor& x) { return module ? module(x) : x; }

Dim head_size_of(const Attention& attention) {
  if (attention.head_size) return *attention.head_size;
  const Dim features = attention.query.weight.size(0);
  if (attention.heads < 1 || features % attention.heads != 0) {
    throw Error("Attention: cannot cut " + features.str() + " features into " +
                std::to_string(attention.heads) + " heads");
  }
  return features / attention.heads;
}

Tensor queries_of(const Attention& attention, const Tensor& x) {
  return apply_if_given(attention.query_norm,
                        split_heads(attention.query(x), head_size_of(attention)));
}

Tensor keys_of(const Attention& attention, const Tensor& x) {
  return apply_if_given(attention.key_norm, split_heads(attention.key(x), head_size_of(attention)));
}

Tensor values_of(const Attention& attention, const Tensor& x) {
  return split_heads(attention.value(x), head_size_of(attention));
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
  return flatten(transpose(mixed, -2, -3), -2);
}

/// What a context that has no custom cache does with keys, values and queries.
CustomCache plain_cache(const Attention& attention, const Context& context,
                        const Tensor& positions) {
  const bool is_causal = context.is_causal || context.cache;
  const std::optional<int64_t> window = attention.window;
  if (window && *window < 1) throw Error("Attention: the window is " + std::to_string(*window));
  if (window && !is_causal) throw Error("Attention: a window needs causal attention");
  CustomCache cache;
  if (context.cache) {
    cache.add_keys = std::bind_front(write_to_cache, context.cache->keys, positions);
    cache.add_values = std::bind_front(write_to_cache, context.cache->values, positions);
  }
  cache.attend = [&, is_causal, window](const Tensor& queries, const KeysValues& source) {
    if (!is_causal) return attend(attention, queries, source, context.mask);
    const Tensor places = context.cache
                              ? arange(queries.graph(), source.keys.size(-2), positions.dtype())
                              : positions;
    return attend(attention, queries, source,
                  within(context.mask, causal_mask(unsqueeze(positions, -1), places, window)));
  };
  return cache;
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

Tensor Rotation::operator()(const Tensor& x) const {
  const Dim pairs = cosines.size(-1);
  const Dim rest = x.size(-1) - 2 * pairs;
  const Tensor turning = rest == 0 ? x : narrow(x, -1, 0, 2 * pairs);
  // A pair's two members lie along an axis of their own, where a flip exchanges them.
  const Tensor members = interleaved ? transpose(unflatten(turning, -1, {pairs, 2}), -2, -1)
                                     : unflatten(turning, -1, {2, pairs});
  const Tensor turned = to(flatten(members * cosines + flip(members, -2) * sines, -2), x.dtype());
  return rest == 0 ? turned : cat({turned, narrow(x, -1, 2 * pairs, rest)}, -1);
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
  const Tensor signs = reshape(arange(x.graph(), -1, 2, 2, type), {2, 1});
  const Tensor angles = unsqueeze(unsqueeze(to(positions, type), -1) * frequencies, -2);
  const auto scaled = [&](const Tensor& y) { return scale == 1 ? y : y * scale; };
  const Tensor turned = Rotation{scaled(cos(angles)), scaled(sin(angles) * signs), interleaved}(x);
  if (!interleaved) return turned;
  const Tensor members = unflatten(narrow(turned, -1, 0, 2 * pairs), -1, {2, pairs});
  return cat({flatten(transpose(members, -2, -1), -2), narrow(x, -1, 2 * pairs, rest)}, -1);
}

KVCache::KVCache(const std::vector<int64_t>& shape, const Device& device, DType type)
    : keys(type, shape, device), values(type, shape, device) {}

KeysValues KVCache::states(Graph graph, const std::string& name) const {
  return {graph.state(name + ".keys", keys), graph.state(name + ".values", values)};
}

Tensor write_to_cache(const Tensor& cache, const Tensor& positions, const Tensor& entries) {
  const Tensor next = index_copy(cache, -2, positions, to(entries, cache.dtype()));
  cache.graph().update(cache, next);
  return next;
}

Tensor causal_mask(const Tensor& query, const Tensor& key, std::optional<int64_t> window) {
  return window && *window < INT32_MAX ? (key <= query) & (key > query - *window) : key <= query;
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
  const CustomCache cache =
      context.custom_cache ? *context.custom_cache : plain_cache(*this, context, positions);
  const auto rotate = [&](const Tensor& y) {
    return context.rotation ? (*context.rotation)(y) : rotary ? (*rotary)(y, positions) : y;
  };
  const KeysValues source{apply_if_given(cache.add_keys, rotate(keys_of(*this, x))),
                          apply_if_given(cache.add_values, values_of(*this, x))};
  return output(cache.attend(rotate(queries_of(*this, x)), source));
}

KeysValues Attention::keys_values(const Tensor& source) const {
  return {keys_of(*this, source), values_of(*this, source)};
}

Tensor Attention::cross(const Tensor& x, const KeysValues& memory, const Tensor& mask) const {
  if (rotary || window) throw Error("Attention: cross-attention has no rotation and no window");
  return output(attend(*this, queries_of(*this, x), memory, mask));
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
  const auto add = [&](const Module& norm, const Module& part, const Module& after = {}) {
    const Tensor sum = y + apply_if_given(after, part(norm_first ? norm(y) : y));
    y = norm_first ? sum : norm(sum);
  };
  add(
      attention_norm, [&](const Tensor& z) { return attention(z, context); }, after_attention_norm);
  if (memory)
    add(cross_norm,
        [&](const Tensor& z) { return cross_attention->cross(z, *memory, memory_mask); });
  add(mlp_norm, mlp, after_mlp_norm);
  return y;
}

}  // namespace snell::nn
