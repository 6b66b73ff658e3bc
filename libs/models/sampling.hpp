// Choosing the next token from the logits, inside the graph.
//
// The order is transformers': biases and bans, penalties, the temperature, and then the filters.
// Which of them are in use decides what is compiled. The values that a caller can set are tensors,
// so that changing them compiles nothing.
#pragma once

#include <compare>

#include "config.hpp"
#include "snell/graph.hpp"
#include "snell/language_model.hpp"

namespace snell::models {

struct Filters {
  bool temperature = false;  ///< Without it the choice is greedy, and the others are off.
  bool top_k = false;
  bool top_p = false;
  bool min_p = false;
  /// Only a model's own settings give these three, so their values are compiled in.
  double typical_p = 1;
  double epsilon_cutoff = 0;
  double eta_cutoff = 0;

  /// Whether any of them may leave a token out.
  bool drop_tokens() const {
    return top_k || top_p || min_p || typical_p < 1 || epsilon_cutoff > 0 || eta_cutoff > 0;
  }
  auto operator<=>(const Filters&) const = default;
};

/// The caller's options with the model's defaults filled in.
struct Sampling {
  Filters filters;
  float temperature = 1;
  float top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
};

/// Throws Error if a value is out of range, or if the model has a setting that is not supported.
Sampling resolve_sampling(const SamplingOptions& options, const Config& config);

uint64_t fresh_seed();

/// What a sequence has on the device for biases and penalties. Each is f32, in the logits' shape.
struct TokenHistory {
  Tensor biases;
  /// How often each token is in the answer so far, plus a half if it is in the prompt.
  Tensor counts;
};

/// Each is f32, with one value for each row of logits.
struct Penalties {
  Tensor repetition;  ///< Divides a positive logit, and multiplies a negative one.
  Tensor presence;
  Tensor frequency;
};

/// The logits after the biases, and then the penalties.
Tensor penalised(const Tensor& logits, const TokenHistory& history, const Penalties& penalties);

/// The logits with minus infinity for each token whose bit in `masks` is clear. A row's mask is
/// i32 [mask_words]. A constraint wins over a ban: a banned token that it allows becomes the least
/// likely, so that it is chosen only if there is no other.
Tensor masked(const Tensor& logits, const Tensor& masks);
inline int64_t mask_words(int64_t vocabulary) { return (vocabulary + 31) / 32; }

/// The values of a Sampling in f32, one for each row of logits, and what makes it random.
struct SamplingTensors {
  Tensor temperature;
  Tensor top_k;
  Tensor top_p;
  Tensor min_p;
  Tensor uniform;  ///< Strictly between 0 and 1, one for each logit.
};

/// Which of the f32 logits, [vocabulary] or [rows, vocabulary], pass the filters. Each filter sees
/// what the one before it has kept. Equal logits stay or go together.
Tensor kept_tokens(const Tensor& logits, const Filters& filters, const SamplingTensors& values);

/// The chosen id of each row, in i32.
Tensor sample(const Tensor& logits, const Filters& filters, const SamplingTensors& values);

/// The ids, whose last axis is the logits' with one element, or -1 where the chosen logit is not
/// finite. The others are not looked at, which saves a pass over them.
Tensor checked(const Tensor& logits, const Tensor& ids);
inline constexpr const char* not_finite =
    "the model's logits are not finite: its weights are damaged, it overflows in this dtype, or "
    "its generation settings ban every token";

}  // namespace snell::models
