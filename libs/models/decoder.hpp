// The one decoder that every family is a variation of, as a graph. Its attention is
// nn::Attention, with products that read packed weights and a cache that may be paged.
//
// It is written naively, attention over the whole context included. The compiler derives the
// streaming, and skips what the masks hide.
#pragma once

#include <span>
#include <vector>

#include "config.hpp"
#include "snell/graph.hpp"
#include "weights.hpp"

namespace snell::models {

/// Refuses a length that the model cannot have.
void check_context(const Config& config, int64_t length);

/// The buffers that grow with the context.
struct ContextMemory {
  /// A cache for several sequences has more `places`, and more `slots` for recurrent states.
  ContextMemory(const Config& config, DType dtype, int64_t length, const Device& device,
                std::optional<int64_t> places = {}, std::optional<DType> cache_dtype = {},
                int64_t slots = 1);

  DType dtype;  ///< That the model computes in.
  DType cache_dtype;
  int64_t length;  ///< Of the longest sequence.

  /// LongRoPE rotates all the tokens of a sequence by other angles once it has more than this many,
  /// so its keys and values must then be computed again. None if no sequence can get that long.
  std::optional<int64_t> longest_short;
  bool is_long(int64_t tokens) const { return longest_short && tokens > *longest_short; }

  /// Each [kv_heads, places, head_dim]. Latent attention has no values, and a layer that reads
  /// another's cache or is recurrent has neither.
  struct Layer {
    Buffer keys;
    Buffer values;
  };
  std::vector<Layer> cache;

  /// A recurrent layer's state, in f32. Another layer has neither.
  struct Recurrent {
    Buffer matrices;  ///< [slots, value heads, key features, value features]
    Buffer recent;    ///< The convolution's last inputs: [slots, taps - 1, channels].
  };
  std::vector<Recurrent> recurrent;

  /// Of each position's rotary angles: f32 [length, 2, pairs]. The sines for the first feature of
  /// a pair are negated. With `longest_short`, that many rows for short sequences follow.
  struct Angles {
    Buffer cosines;
    Buffer sines;
  };
  std::vector<Angles> angles;  ///< For each of the model's rotaries.
};

/// The id as the decoder takes it. A token of a sequence that `is_long` is marked by a negative id.
/// One that lies past `longest_short` needs no mark, since its position shows as much.
inline int32_t marked(int32_t id, bool is_long) { return is_long ? -1 - id : id; }
std::vector<int32_t> marked(std::span<const int32_t> ids, bool is_long);

/// What the KV cache takes for each token of the context.
double cache_bytes_per_token(const Config& config, DType dtype);
/// What one sequence's recurrent state takes.
double state_bytes(const Config& config);
/// The most tokens that one prefill takes. `is_shared` if other sequences wait for it.
int64_t longest_prefill(const Config& config, const Device& device, bool is_shared);
/// What a decode step reads of the state, and of a KV cache that holds `cached` tokens.
double cache_bytes_read(const Config& config, DType dtype, double cached);

/// Adds the model to the graph of `tokens`, i32 [n], the first of which is at `position`, an i32
/// scalar. Their keys and values go into the cache, as state. Returns the logits that follow each
/// token, f32 [n, vocabulary]; a program that leaves them unused does not pay for them. Only
/// the first `reach` places of the cache are looked at, and the tokens must lie within them.
/// A recurrent model must be given a sequence's tokens in order, each once.
Tensor decoder(const Config& config, const Weights& weights, const ContextMemory& memory,
               const Tensor& tokens, const Tensor& position, int64_t reach);

/// What the head would be given for whole texts, i32 [texts, tokens]: f32 [texts, tokens, width].
/// Of `memory` it uses the angles, and not the cache.
Tensor last_states(const Config& config, const Weights& weights, const ContextMemory& memory,
                   const Tensor& texts);

/// Where sequences lie in a cache that is cut into pages.
struct Paging {
  int64_t page_size = 0;
  Tensor tables;  ///< i32 [sequences, pages]. Any page will do past a sequence's end.
  /// Where the tokens go, in i32: a place in the cache for each, or a page for each pageful.
  Tensor targets;
  /// Only a recurrent model has these. i32 [sequences, 2]: where each one's state is, and where it
  /// goes. For one sequence's run, i32 []: how many tokens come before the padding, if there is
  /// any.
  Tensor slots, count;
  /// i32 [1, pages], if the tokens go on past one for each of `tables`. The rest are then a run of
  /// this sequence's, and get no logits.
  Tensor run_table;
};

/// The same for tokens at `positions`, i32 [n]: those of one sequence, or one of each of n, or
/// both.
///
/// Pages hold only finite numbers. The graph gains the output "clamped", i32 [n], which is 1 for a
/// token with a key or a value that was not finite. The logits from that token on are wrong.
Tensor decoder(const Config& config, const Weights& weights, const ContextMemory& memory,
               const Tensor& tokens, const Tensor& positions, const Paging& paging);

}  // namespace snell::models
