// What takes attention's place in a recurrent layer: a short convolution, and the gated delta rule.
#pragma once

#include "cached_attention.hpp"

namespace snell::models {

/// `x` is [tokens, width]. It updates the layer's states in `memory`.
Tensor recurrent_layer(PartOps& parts, const ContextMemory& memory, const Placement& placement,
                       const Tensor& x);

}  // namespace snell::models
