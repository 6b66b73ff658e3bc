// Choosing the next token from the logits, inside the graph.
//
// Which filters are in use decides what is compiled. Their values are tensors, so that changing
// them compiles nothing.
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

  auto operator<=>(const Filters&) const = default;
};

/// The caller's options with the model's defaults filled in.
struct Sampling {
  Filters filters;
  float temperature = 1;
  float top_k = 0;
  float top_p = 1;
};

/// Throws Error if a value is out of range.
Sampling resolve_sampling(const SamplingOptions& options, const Config& config);

uint64_t fresh_seed();

/// The values of a Sampling in f32, one for each row of logits, and what makes it random.
struct SamplingTensors {
  Tensor temperature;
  Tensor top_k;
  Tensor top_p;
  Tensor uniform;  ///< Strictly between 0 and 1, one for each logit.
};

/// Which of the f32 logits, [vocabulary] or [rows, vocabulary], pass top-k and then top-p. Equal
/// logits stay or go together.
Tensor kept_tokens(const Tensor& logits, const Filters& filters, const SamplingTensors& values);

/// The chosen id of each row, in i32.
Tensor sample(const Tensor& logits, const Filters& filters, const SamplingTensors& values);

/// The ids, whose last axis is the logits' with one element, or -1 where the chosen logit is not
/// finite. The others are not looked at, which saves a pass over them.
Tensor checked(const Tensor& logits, const Tensor& ids);
inline constexpr const char* not_finite =
    "the model's logits are not finite: its weights are damaged, or it overflows in this dtype";

}  // namespace snell::models
