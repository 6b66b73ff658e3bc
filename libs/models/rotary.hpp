// The frequencies of rotary position embeddings, under each kind of scaling.
#pragma once

#include <cstdint>
#include <vector>

namespace snell::models {

class Settings;

struct Rotary {
  /// Radians per position for each pair of a head's features. Any further features do not turn.
  std::vector<float> frequencies;
  /// LongRoPE has others for a sequence that is longer than the model's original context.
  std::vector<float> long_frequencies;
  int64_t longest_short_context = INT64_MAX;
  double amplitude = 1;
  int64_t extended_context = 0;  ///< What YaRN stretches the original context to.
  /// Whether they would change with every token beyond the model's length.
  bool is_dynamic = false;
};

/// The model's own, and then that of its sliding layers if they have another.
std::vector<Rotary> read_rotaries(const Settings& file, int64_t head_dim, int64_t sliding_head_dim,
                                  int64_t max_positions);

}  // namespace snell::models
