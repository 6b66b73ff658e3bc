#include "decoder.hpp"

#include <fmt/core.h>

#include <cmath>

#include "snell/ops.hpp"

namespace snell::models {
namespace {

using enum DType;

/// x · yᵀ with an f32 result. Rounding `x` to a narrower `y`'s type permits matrix instructions.
Tensor product(const Tensor& x, const Tensor& y) {
  return matmul(to(to(x, y.dtype()), F32), transpose(to(y, F32), -2, -1));
}

/// Everything between two products is f32, whatever the type of the weights.
class Decoder {
 public:
  Decoder(const Config& config, const Weights& weights, const ContextMemory& memory,
          const Tensor& positions, int64_t reach)
      : config_(config),
        weights_(weights),
        memory_(memory),
        graph_(positions.graph()),
        positions_(positions),
        reach_(reach),
        cosines_(index_select(graph_.constant(memory.cosines), 0, positions)),
        sines_(index_select(graph_.constant(memory.sines), 0, positions)) {}

  Tensor logits(const Tensor& tokens) {
    Tensor x = embed(tokens);
    for (int64_t index = 0; index < config_.layers; index++) {
      const std::string layer = fmt::format("model.layers.{}.", index);
      x = x +
          attention(norm(x, layer + "input_layernorm"), layer + "self_attn.", memory_.cache[index]);
      x = x + mlp(norm(x, layer + "post_attention_layernorm"), layer + "mlp.");
    }
    return product(norm(x, "model.norm"), weight(head_name(config_)));
  }

 private:
  Tensor weight(const std::string& name) {
    return weights_.at(name).matrix(graph_, memory_.cache[0].keys.dtype());
  }

  Tensor embed(const Tensor& tokens) { return weights_.at(embedding_name).rows(tokens); }

  Tensor project(const Tensor& x, const std::string& name) {
    const Tensor y = product(x, weight(name + ".weight"));
    return weights_.contains(name + ".bias") ? y + to(weight(name + ".bias"), F32) : y;
  }

  Tensor norm(const Tensor& x, const std::string& name) {
    return rms_norm(x, {config_.width}, to(weight(name + ".weight"), F32), config_.norm_epsilon);
  }

  Tensor mlp(const Tensor& x, const std::string& name) {
    const Tensor hidden = silu(project(x, name + "gate_proj")) * project(x, name + "up_proj");
    return project(hidden, name + "down_proj");
  }

  /// [tokens, heads * head_dim] to [heads, tokens, head_dim].
  Tensor split_heads(const Tensor& x) const {
    return transpose(unflatten(x, 1, {x.size(1) / config_.head_dim, config_.head_dim}), 0, 1);
  }

  /// Feature i of a head turns with feature i + head_dim / 2.
  Tensor rotate(const Tensor& x) const {
    const Tensor halves = unflatten(x, 2, {2, config_.head_dim / 2});
    return flatten(halves * cosines_ + flip(halves, 2) * sines_, 2);
  }

  /// Writes `rows` at the tokens' positions, and returns the cache within reach.
  Tensor append(const std::string& name, const Buffer& cache, const Tensor& rows) {
    const Tensor before = graph_.state(name, cache);
    const Tensor after = index_copy(before, 1, positions_, to(rows, cache.dtype()));
    graph_.update(before, after);
    return narrow(after, 1, 0, reach_);
  }

  Tensor attention(const Tensor& x, const std::string& name, const ContextMemory::Layer& cache) {
    const auto heads = [&](const char* part) { return split_heads(project(x, name + part)); };
    const Tensor keys = append(name + "keys", cache.keys, rotate(heads("k_proj")));
    const Tensor values = append(name + "values", cache.values, heads("v_proj"));
    const Shape groups = {config_.kv_heads, config_.heads / config_.kv_heads};
    const Tensor queries = unflatten(rotate(heads("q_proj")), 0, groups);

    const Tensor scores = product(queries, unsqueeze(keys, 1)) * (1 / std::sqrt(config_.head_dim));
    const Tensor seen = arange(graph_, keys.size(1), I32) <= unsqueeze(positions_, 1);
    const Tensor shares = softmax(where(seen, scores, -INFINITY), -1);
    const Tensor mixed = product(shares, transpose(unsqueeze(values, 1), -2, -1));
    return project(flatten(permute(mixed, {2, 0, 1, 3}), 1), name + "o_proj");
  }

  const Config& config_;
  const Weights& weights_;
  const ContextMemory& memory_;
  Graph graph_;
  Tensor positions_;
  int64_t reach_;
  Tensor cosines_;
  Tensor sines_;
};

}  // namespace

ContextMemory::ContextMemory(const Config& config, DType dtype, int64_t length,
                             const Device& device) {
  const std::vector<int64_t> shape = {config.kv_heads, length, config.head_dim};
  for (int64_t layer = 0; layer < config.layers; layer++) {
    cache.push_back({Buffer(dtype, shape, device), Buffer(dtype, shape, device)});
  }
  std::vector<float> cosine_table;
  std::vector<float> sine_table;
  for (int64_t position = 0; position < length; position++) {
    for (const float sign : {-1.0f, 1.0f}) {
      for (const float frequency : config.rotary_frequencies) {
        // In f32, as the models were trained: an exact angle differs at late positions.
        const float angle = static_cast<float>(position) * frequency;
        cosine_table.push_back(std::cos(angle));
        sine_table.push_back(sign * std::sin(angle));
      }
    }
  }
  cosines = Buffer(cosine_table, {length, 2, config.head_dim / 2}).to(device);
  sines = Buffer(sine_table, cosines.shape()).to(device);
}

double cache_bytes_per_token(const Config& config, DType dtype) {
  return 2.0 * config.layers * config.kv_heads * config.head_dim * size_of(dtype);
}

Tensor decoder(const Config& config, const Weights& weights, const ContextMemory& memory,
               const Tensor& tokens, const Tensor& position, int64_t reach) {
  const Tensor positions = position + arange(tokens.graph(), tokens.size(0), I32);
  return Decoder(config, weights, memory, positions, reach).logits(tokens);
}

}  // namespace snell::models
