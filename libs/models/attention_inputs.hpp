// How a layer makes its queries, keys and values, and what it makes of attention's result.
#pragma once

#include "part_ops.hpp"
#include "snell/nn/transformer.hpp"

namespace snell::models {

nn::Attention plain_attention(PartOps& parts);

/// Every head's keys and values are products of the same few latent features. Those products move
/// to the queries and the results, so the heads share one key, and only that is cached. Its first
/// features are the value too. The module applies `rotation` itself.
nn::Attention latent_attention(PartOps& parts, const nn::Rotation& rotation);

}  // namespace snell::models
