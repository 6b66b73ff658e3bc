#include "attention_inputs.hpp"

#include "snell/ops.hpp"

namespace snell::models {
namespace {

using enum Part;

/// In transformers, the norms inside latent attention do not follow the model's setting.
constexpr double latent_norm_epsilon = 1e-6;

/// [tokens, heads * size] becomes [heads, tokens, size].
Tensor by_head(const Tensor& x, int64_t heads) {
  return transpose(unflatten(x, 1, {heads, -1}), 0, 1);
}

Tensor by_token(const Tensor& x) { return flatten(transpose(x, 0, 1), 1); }

/// The projections for the queries, the keys and the values.
std::vector<nn::Linear> projections_of(PartOps& parts) {
  const LayerConfig& layer = parts.layer();
  const int64_t shared = layer.kv_heads * layer.head_dim;
  if (parts.has(QueryKeyValue))
    return parts.projections(QueryKeyValue, {parts.config.heads * layer.head_dim, shared, shared});
  if (parts.has(Value))
    return {parts.projection(Query), parts.projection(Key), parts.projection(Value)};
  // Without a Key, the cache is another layer's, and nothing reads the last two.
  const nn::Linear query = parts.projection(Query);
  const nn::Linear key = parts.has(Key) ? parts.projections(Key, {shared})[0] : query;
  return {query, key, key};
}

/// [heads, latent, features]: takes the part of a query that is not rotated to the latent features.
Tensor key_matrices(PartOps& parts) {
  const int64_t heads = parts.config.heads;
  if (parts.has(KeyUp)) return unflatten(parts.matrix(KeyUp), 0, {heads, -1});
  const Tensor both = unflatten(parts.matrix(KeyValueUp), 0, {heads, -1});
  return transpose(narrow(both, 1, 0, parts.config.latent.plain_features), 1, 2);
}

/// [heads, features, latent]
Tensor value_matrices(PartOps& parts) {
  const LatentConfig& latent = parts.config.latent;
  const Tensor held = unflatten(parts.matrix(parts.has(ValueUp) ? ValueUp : KeyValueUp), 0,
                                {parts.config.heads, -1});
  return narrow(held, 1, held.size(1) - latent.value_features, latent.value_features);
}

}  // namespace

nn::Attention plain_attention(PartOps& parts) {
  const Config& config = parts.config;
  const int64_t size = parts.layer().head_dim;
  std::vector<nn::Linear> inputs = projections_of(parts);
  const auto then = [](const nn::Linear& first, const nn::Module& second) {
    return nn::Linear::custom([=](const Tensor& x) { return second(first(x)); });
  };
  if (config.norms_values) {
    inputs[2] = then(inputs[2], [&config, size](const Tensor& x) {
      return flatten(rms_norm(unflatten(x, 1, {-1, size}), {size}, {}, config.norm_epsilon), 1);
    });
  }
  nn::Linear output = parts.projection(AttentionOutput);
  if (config.gates_attention) {
    const auto gates = std::make_shared<Tensor>();
    inputs[0] = then(inputs[0], [gates, size](const Tensor& x) {
      const Tensor pairs = unflatten(x, 1, {-1, 2, size});
      *gates = flatten(select(pairs, 2, 1), 1);
      return flatten(select(pairs, 2, 0), 1);
    });
    output = nn::Linear::custom([=](const Tensor& x) { return output(x * sigmoid(*gates)); });
  }
  const bool norms_heads = !config.norms_all_heads;
  return {.query = norms_heads ? inputs[0] : then(inputs[0], parts.norm(QueryNorm)),
          .key = norms_heads ? inputs[1] : then(inputs[1], parts.norm(KeyNorm)),
          .value = inputs[2],
          .output = output,
          .heads = config.heads,
          .query_norm = norms_heads ? parts.norm(QueryNorm) : nullptr,
          .key_norm = norms_heads ? parts.norm(KeyNorm) : nullptr,
          .head_size = size};
}

nn::Attention latent_attention(PartOps& parts, const nn::Rotation& rotation) {
  const LatentConfig& latent = parts.config.latent;
  const int64_t heads = parts.config.heads;
  const auto query = [&parts, &latent, heads, rotation](const Tensor& x) {
    const Tensor all = parts.has(Query)
                           ? parts.project(x, Query)
                           : parts.project(parts.norm(parts.project(x, QueryDown), QueryDownNorm,
                                                      latent_norm_epsilon),
                                           QueryUp);
    const auto halves =
        split_with_sizes(by_head(all, heads), {latent.plain_features, latent.rotated_features}, 2);
    const Labelling own = parts.labelling("linear", KeyUp);
    return by_token(cat({product(halves[0], key_matrices(parts)), rotation(halves[1])}, 2));
  };
  const auto key = [&parts, &latent, rotation](const Tensor& x) {
    const auto halves =
        split_with_sizes(parts.project(x, Latent), {latent.features, latent.rotated_features}, 1);
    return cat({parts.norm(halves[0], LatentNorm, latent_norm_epsilon), rotation(halves[1])}, 1);
  };
  const auto output = [&parts, heads](const Tensor& mixed) {
    const Labelling own = parts.labelling("linear", ValueUp);
    return parts.project(by_token(product(by_head(mixed, heads), value_matrices(parts))),
                         AttentionOutput);
  };
  return {.query = nn::Linear::custom(query),
          .key = nn::Linear::custom(key),
          .value = nn::Linear::custom(key),
          .output = nn::Linear::custom(output),
          .heads = heads,
          .head_size = parts.layer().head_dim};
}

}  // namespace snell::models
