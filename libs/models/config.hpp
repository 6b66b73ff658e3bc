// What config.json and generation_config.json say about a model.
//
// A setting that changes the model's logits is either honoured or refused by name. What a file
// leaves out has the default that transformers gives it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "snell/dtype.hpp"

namespace snell::models {

struct GenerationConfig {
  bool do_sample = false;
  double temperature = 1;
  int64_t top_k = 50;
  double top_p = 1;
  std::vector<int32_t> eos_ids;  ///< From both files.
};

struct Config {
  int64_t vocabulary = 0;
  int64_t width = 0;
  int64_t mlp_width = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t max_positions = 0;
  double norm_epsilon = 0;
  bool attention_bias = false;
  bool mlp_bias = false;
  bool tied_embeddings = false;
  DType dtype = DType::F32;
  /// Radians per position for each of a head's head_dim / 2 pairs, with any scaling applied.
  std::vector<float> rotary_frequencies;
  GenerationConfig generation;
};

Config read_config(const std::filesystem::path& folder);

}  // namespace snell::models
