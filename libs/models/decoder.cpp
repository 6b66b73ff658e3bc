#include "decoder.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "attention_inputs.hpp"
#include "cached_attention.hpp"
#include "feed_forward.hpp"
#include "recurrent_layer.hpp"
#include "snell/ops.hpp"

namespace snell::models {
namespace {

using enum DType;
using enum Part;

/// Everything between two products is f32, whatever the type of the weights.
class Decoder {
 public:
  Decoder(const Config& config, const Weights& weights, const ContextMemory& memory,
          const Placement& placement)
      : config_(config),
        memory_(memory),
        at_(placement),
        parts_{config, weights, memory.dtype, at_.positions.graph(), at_.positions.size(0)} {}

  Tensor last_states(Tensor tokens) {
    Tensor angle_rows = in_context();
    if (const std::optional<int64_t> limit = memory_.longest_short) {
      const Tensor is_short = (tokens >= 0) & (angle_rows < *limit);
      angle_rows = where(is_short, angle_rows + memory_.length, angle_rows);
      tokens = where(tokens < 0, -1 - tokens, tokens);
    }
    for (const auto& [cosines, sines] : memory_.angles) {
      rotations_.push_back({index_select(parts_.graph.constant(cosines), 0, angle_rows),
                            index_select(parts_.graph.constant(sines), 0, angle_rows),
                            config_.storage.rotates_neighbours});
    }
    Tensor x = parts_.look_up(tokens, Embedding);
    if (config_.embedding_scale) x = x * *config_.embedding_scale;
    if (parts_.has(Positions)) x = x + parts_.look_up(in_context(), Positions);
    const Tensor inputs = parts_.has(LayerEmbedding) ? layer_inputs(tokens, x) : Tensor();
    for (int64_t& layer = parts_.layer_number; layer < std::ssize(config_.layers); layer++) {
      x = block(x);
      if (inputs.defined()) x = x + gated_input(x, select(inputs, 1, layer));
      if (parts_.has(LayerScale)) x = x * parts_.vector(LayerScale);
    }
    return parts_.norm(x, FinalNorm);
  }

  Tensor logits(const Tensor& tokens) {
    Tensor x = last_states(tokens);
    if (at_.is_mixed()) x = narrow(x, 0, 0, at_.paging->tables.size(0));
    const Labelling head = parts_.labelling("linear", Head);
    const Tensor scores = parts_.has(Head) ? parts_.project(x, Head) : parts_.times(x, Embedding);
    return soft_cap(config_.logit_divisor ? scores * (1 / *config_.logit_divisor) : scores,
                    config_.logit_cap);
  }

  Tensor clamped() const { return attention_.clamped(); }

 private:
  /// The padding of a last page may lie past the context.
  Tensor in_context() const {
    const bool overhangs =
        at_.is_mixed() || (at_.paging && memory_.length % at_.paging->page_size != 0);
    return overhangs ? minimum(at_.positions, memory_.length - 1) : at_.positions;
  }

  /// [tokens, layers, features]: what each layer is told of the token, from both embeddings.
  Tensor layer_inputs(const Tensor& tokens, const Tensor& embedded) {
    const int64_t size = config_.layer_input_width;
    const auto by_layer = [&](const Tensor& x) { return unflatten(x, 1, {-1, size}); };
    const Tensor made = parts_.project(embedded, LayerInputs) * (1 / std::sqrt(config_.width));
    const Tensor own = parts_.look_up(tokens, LayerEmbedding) * std::sqrt(size);
    return (parts_.norm(by_layer(made), LayerInputsNorm) + by_layer(own)) * std::sqrt(0.5);
  }

  Tensor gated_input(const Tensor& x, const Tensor& input) {
    const Tensor gate = parts_.activation()(parts_.project(x, InputGate));
    return parts_.norm(parts_.project(gate * input, InputUp), AfterInputNorm);
  }

  Tensor attend(const Tensor& x) {
    nn::Context context{.positions = at_.positions, .custom_cache = attention_.cache()};
    if (parts_.has(Latent)) return latent_attention(parts_, rotations_[0])(x, context);
    if (const std::optional<size_t> rotary = parts_.layer().rotary)
      context.rotation = rotations_[*rotary];
    return plain_attention(parts_)(x, context);
  }

  Tensor block(const Tensor& x) {
    const auto ending = [&](const Tensor& result, Part last_norm) {
      const Tensor y = parts_.norm(result, last_norm);
      return config_.residual_scale ? y * *config_.residual_scale : y;
    };
    const Tensor normed = parts_.norm(x, AttentionNorm);
    const Tensor mixed = parts_.layer().is_recurrent ? recurrent_layer(parts_, memory_, at_, normed)
                                                     : attend(normed);
    const Tensor y = x + ending(mixed, AfterAttentionNorm);
    return y + ending(feed_forward(parts_, y), AfterMlpNorm);
  }

  const Config& config_;
  const ContextMemory& memory_;
  Placement at_;
  PartOps parts_;
  CachedAttention attention_{parts_, memory_, at_};
  std::vector<nn::Rotation> rotations_;
};

/// What a layer reads for each token that it sees.
double cached_bytes(const Config& config, const LayerConfig& layer, DType dtype) {
  const double tensors = layer.is_recurrent ? 0 : config.latent.features > 0 ? 1 : 2;
  return tensors * layer.kv_heads * layer.head_dim * size_of(dtype);
}

ContextMemory::Angles tabulate(const Rotary& rotary, int64_t length, int64_t short_rows,
                               const Device& device) {
  const auto amplitude = static_cast<float>(rotary.amplitude);
  std::vector<float> cosines;
  std::vector<float> sines;
  for (int64_t row = 0; row < length + short_rows; row++) {
    const int64_t position = row % length;
    const bool is_long = row < length && length > rotary.longest_short_context;
    const std::vector<float>& frequencies = is_long ? rotary.long_frequencies : rotary.frequencies;
    for (const float sign : {-1.0f, 1.0f}) {
      for (const float frequency : frequencies) {
        // In f32, as the models were trained: an exact angle differs at late positions.
        const float angle = static_cast<float>(position) * frequency;
        cosines.push_back(amplitude * std::cos(angle));
        sines.push_back(sign * amplitude * std::sin(angle));
      }
    }
  }
  const std::vector<int64_t> shape = {length + short_rows, 2, std::ssize(rotary.frequencies)};
  return {Buffer(cosines, shape).to(device), Buffer(sines, shape).to(device)};
}

}  // namespace

void check_context(const Config& config, int64_t length) {
  if (length > config.max_positions && !config.why_no_longer.empty())
    throw Error(fmt::format("the context cannot be {}: {}", length, config.why_no_longer));
}

ContextMemory::ContextMemory(const Config& config, DType dtype, int64_t length,
                             const Device& device, std::optional<int64_t> places,
                             std::optional<DType> cache_dtype, int64_t slots)
    : dtype(dtype), cache_dtype(cache_dtype.value_or(dtype)), length(length) {
  check_context(config, length);
  for (const LayerConfig& layer : config.layers) {
    auto& [keys, values] = cache.emplace_back();
    auto& [matrices, recent] = recurrent.emplace_back();
    if (const RecurrenceConfig& sizes = config.recurrence; layer.is_recurrent) {
      matrices =
          Buffer(F32, {slots, sizes.value_heads, sizes.key_features, sizes.value_features}, device);
      recent = Buffer(F32, {slots, sizes.taps - 1, sizes.channels()}, device);
    } else if (!layer.cache_of) {
      const std::vector<int64_t> shape = {layer.kv_heads, places.value_or(length), layer.head_dim};
      keys = Buffer(this->cache_dtype, shape, device);
      if (config.latent.features == 0) values = Buffer(this->cache_dtype, shape, device);
    }
  }
  for (const Rotary& rotary : config.rotaries) {
    if (rotary.longest_short_context < length) longest_short = rotary.longest_short_context;
  }
  for (const Rotary& rotary : config.rotaries)
    angles.push_back(tabulate(rotary, length, longest_short.value_or(0), device));
}

std::vector<int32_t> marked(std::span<const int32_t> ids, bool is_long) {
  std::vector<int32_t> result;
  for (const int32_t id : ids) result.push_back(marked(id, is_long));
  return result;
}

double cache_bytes_per_token(const Config& config, DType dtype) {
  double bytes = 0;
  for (const LayerConfig& layer : config.layers)
    bytes += layer.cache_of ? 0 : cached_bytes(config, layer, dtype);
  return bytes;
}

double state_bytes(const Config& config) {
  const RecurrenceConfig& sizes = config.recurrence;
  const int64_t floats = sizes.value_heads * sizes.key_features * sizes.value_features +
                         (sizes.taps - 1) * sizes.channels();
  const auto layers = std::ranges::count_if(config.layers, &LayerConfig::is_recurrent);
  return static_cast<double>(layers * floats) * sizeof(float);
}

int64_t longest_prefill(const Config& config, const Device& device, bool is_shared) {
  // A recurrent layer does the work of the longest run in every run.
  if (config.is_recurrent()) return device.is_cpu() ? 128 : 512;
  // A chunk that others wait for is no longer than it takes to be efficient.
  return !device.is_cpu() ? 2048 : is_shared ? 128 : 512;
}

double cache_bytes_read(const Config& config, DType dtype, double cached) {
  double bytes = state_bytes(config);
  for (const LayerConfig& layer : config.layers) {
    bytes += std::min<double>(cached, layer.window.value_or(INT32_MAX)) *
             cached_bytes(config, layer, dtype);
  }
  return bytes;
}

Tensor decoder(const Config& config, const Weights& weights, const ContextMemory& memory,
               const Tensor& tokens, const Tensor& position, int64_t reach) {
  const Tensor positions = position + arange(tokens.graph(), tokens.size(0), I32);
  return Decoder(config, weights, memory, {positions, reach}).logits(tokens);
}

Tensor last_states(const Config& config, const Weights& weights, const ContextMemory& memory,
                   const Tensor& texts) {
  const Dim length = texts.size(1);
  const Tensor positions = flatten(expand(arange(texts.graph(), length, I32), texts.shape()));
  Decoder model(config, weights, memory,
                {.positions = positions, .reach = length, .has_cache = false});
  return unflatten(model.last_states(flatten(texts)), 0, texts.shape());
}

Tensor decoder(const Config& config, const Weights& weights, const ContextMemory& memory,
               const Tensor& tokens, const Tensor& positions, const Paging& paging) {
  const Dim reach = paging.tables.size(1) * paging.page_size;
  Decoder model(config, weights, memory, {positions, reach, paging});
  const Tensor logits = model.logits(tokens);
  tokens.graph().output("clamped", to(model.clamped(), I32));
  return logits;
}

}  // namespace snell::models
