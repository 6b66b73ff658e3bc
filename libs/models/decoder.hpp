// The Llama architecture, as a graph.
//
// It is written naively, attention over the whole context included. The compiler derives the
// streaming, and skips what the mask hides.
#pragma once

#include <vector>

#include "config.hpp"
#include "snell/graph.hpp"
#include "weights.hpp"

namespace snell::models {

/// The buffers that grow with the context.
struct ContextMemory {
  ContextMemory(const Config& config, DType dtype, int64_t length, const Device& device);

  /// Each [kv_heads, length, head_dim].
  struct Layer {
    Buffer keys;
    Buffer values;
  };
  std::vector<Layer> cache;
  /// Of each position's rotary angles: f32 [length, 2, head_dim / 2]. The sines for the first half
  /// of a head are negated.
  Buffer cosines;
  Buffer sines;
};

/// What the KV cache takes for each token of the context.
double cache_bytes_per_token(const Config& config, DType dtype);

/// Adds the model to the graph of `tokens`, i32 [n], the first of which is at `position`, an i32
/// scalar. Their keys and values go into the cache, as state. Returns the logits that follow each
/// token, f32 [n, vocabulary]; a program that leaves them unused does not pay for them. Only
/// the first `reach` places of the cache are looked at, and the tokens must lie within them.
Tensor decoder(const Config& config, const Weights& weights, const ContextMemory& memory,
               const Tensor& tokens, const Tensor& position, int64_t reach);

}  // namespace snell::models
