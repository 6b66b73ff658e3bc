// The gated delta rule: a matrix for each head that decays, and is corrected by each token.
//
//   state ← exp(decay) · state
//   state ← state + rate · key ⊗ (value − keyᵀ · state)
//   result = queryᵀ · state
#pragma once

#include "snell/graph.hpp"

namespace snell::models {

/// All f32. The axes in front are [sequences, heads] for one step, and [heads, tokens] for a run.
struct DeltaInputs {
  Tensor queries, keys, values;  ///< [..., features]
  Tensor rates, decays;          ///< [..., 1]
};

struct DeltaResult {
  Tensor mixed;  ///< In the shape of the values.
  Tensor state;
};

/// One token of each sequence. `state` is [sequences, heads, key features, value features].
DeltaResult delta_step(const DeltaInputs& inputs, const Tensor& state);

/// Tokens of one sequence, whose `state` is [heads, key features, value features]. The graph grows
/// with the most tokens that there may be. One whose rate and decay are 0 leaves the state as it
/// is.
DeltaResult delta_run(const DeltaInputs& inputs, const Tensor& state);

}  // namespace snell::models
