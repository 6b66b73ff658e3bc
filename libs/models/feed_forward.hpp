// A layer's second half: an MLP, experts, or both.
#pragma once

#include "part_ops.hpp"

namespace snell::models {

/// `x` is [tokens, width], and has not been through the layer's MlpNorm.
Tensor feed_forward(PartOps& parts, const Tensor& x);

}  // namespace snell::models
