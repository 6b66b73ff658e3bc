// The settings of parts that only one or two families have.
#pragma once

#include "config.hpp"

namespace snell::models {

/// These three take a config whose layers have their sizes and windows.
void read_recurrence(const Settings& file, Config& config);
void read_latent_attention(const Settings& file, Config& config);
/// Sizes by layer, caches that layers share, and the features of the embeddings for each layer.
void read_unequal_layers(const Settings& file, Config& config);
/// Takes a config whose experts have their count.
void read_grouped_experts(const Settings& file, Config& config);

}  // namespace snell::models
