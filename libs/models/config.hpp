// What a folder's config.json and generation_config.json, or a GGUF file, say about a model.
//
// A setting that changes the model's logits is either honoured or refused by name. What a file
// leaves out has the default that transformers, or llama.cpp, gives it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "families.hpp"
#include "generation_config.hpp"
#include "quantization_config.hpp"
#include "rotary.hpp"
#include "snell/dtype.hpp"

namespace snell {
class Gguf;
}

namespace snell::models {

inline constexpr int64_t most_layers = 1024;
inline constexpr int64_t most_heads = 4096;
inline constexpr int64_t most_experts = 1024;
inline constexpr int64_t widest_head = 4096;
inline constexpr int64_t widest_layer = 1 << 20;

enum class Activation : uint8_t { Silu, Gelu, TanhGelu, Relu };

struct LayerConfig {
  int64_t kv_heads = 0;
  int64_t head_dim = 0;           ///< Of a cached key.
  int64_t mlp_width = 0;          ///< 0 if experts take the MLP's place.
  std::optional<int64_t> window;  ///< The most tokens that one sees, itself included.
  std::optional<size_t> rotary;   ///< Which of the model's, if its queries and keys are rotated.
  double score_scale = 1;
  bool has_experts = false;
  bool is_recurrent = false;
  bool values_are_keys = false;     ///< Whether Key makes both, before their norms.
  std::optional<int64_t> cache_of;  ///< The earlier layer whose keys and values it reads.
};

/// The sizes of latent attention, in features. All are 0 in a model without it.
struct LatentConfig {
  int64_t features = 0;
  int64_t query_features = 0;  ///< After QueryDown, if there is one.
  /// These three are a head's. Its queries and keys have the first two.
  int64_t plain_features = 0, rotated_features = 0, value_features = 0;
};

/// The sizes of the recurrent layers. All are 0 in a model that has none.
struct RecurrenceConfig {
  int64_t key_heads = 0, value_heads = 0;
  int64_t key_features = 0, value_features = 0;  ///< Of a head.
  int64_t taps = 0;                              ///< Of the convolution.

  int64_t channels() const { return 2 * key_heads * key_features + value_heads * value_features; }
};

/// In place of the activation: g · sigmoid(slope · g) · (u + 1), with g and |u| cut to `most`.
struct GateLimit {
  double most = 0;
  double slope = 0;
};

struct ExpertConfig {
  int64_t count = 0;
  int64_t chosen = 0;  ///< For each token.
  int64_t width = 0;
  bool renormalised = false;  ///< Whether the shares of the chosen ones add up to 1.
  double scale = 1;           ///< Of those shares.
  /// A token chooses only among the experts of its best groups.
  int64_t groups = 1, chosen_groups = 1;
  int64_t shared_width = 0;
  std::optional<GateLimit> gate_limit;
};

/// Scores are multiplied by 1 + rate * log(1 + position / period), with the quotient rounded down.
struct ScoreGrowth {
  double rate = 0;
  int64_t period = 1;
};

/// How the file holds the weights.
struct Storage {
  PartNames names;
  std::vector<std::pair<std::string, std::string>> prefixes;  ///< These three as in Family.
  bool norms_lack_one = false;
  bool layers_transposed = false;
  bool rotates_neighbours = false;    ///< Rather than feature i with i + head_dim / 2.
  bool f32_vectors = false;           ///< Norms and biases stay so, whatever the model's type.
  PartNames stacked_experts;          ///< As in Family.
  bool experts_interleaved = false;   ///< As in Family.
  bool tiles_key_heads = false;       ///< As in Family.
  bool decay_scales_are_logs = true;  ///< Of their negatives.
  QuantizationConfig quantization;
};

struct Config {
  int64_t vocabulary = 0;
  int64_t width = 0;
  int64_t heads = 0;
  int64_t max_positions = 0;  ///< The longest context that is chosen unasked.
  /// If it is not empty, why no longer one may be asked for.
  std::string why_no_longer;
  int64_t trained_positions = 0;  ///< The longest context that the model was made for.
  std::vector<LayerConfig> layers;
  std::vector<Rotary> rotaries;
  int64_t spare_layers = 0;  ///< Those after the last, which predict further tokens and are unused.
  ExpertConfig experts;
  LatentConfig latent;
  RecurrenceConfig recurrence;
  int64_t layer_input_width = 0;  ///< The features of LayerEmbedding for each layer.
  int64_t layer_input_vocabulary = 0;
  Activation activation = Activation::Silu;
  double norm_epsilon = 0;
  bool centres_norms = false;
  bool norms_all_heads = false;  ///< These three as in Family.
  bool gates_attention = false;
  bool norms_values = false;
  std::optional<double> embedding_scale;
  std::optional<double> residual_scale;  ///< Of what attention and the MLP add.
  std::optional<double> logit_divisor;
  std::optional<ScoreGrowth> score_growth;
  std::optional<double> score_cap;
  std::optional<double> logit_cap;
  bool tied_embeddings = false;
  std::set<Part> biased;
  Storage storage;
  std::string weights_file;           ///< Within the folder, if config.json names one.
  std::vector<std::string> warnings;  ///< For the user, about settings that have no effect.
  DType dtype = DType::F32;
  bool fp8_activations = false;  ///< As in ModelOptions. No file sets it.
  GenerationConfig generation;

  bool is_recurrent() const { return recurrence.taps > 0; }
};

Config read_config(const std::filesystem::path& folder);
Config read_config(const Gguf& file);

/// What both of those share: all but `generation`. `file` has transformers' names, and gains the
/// family's defaults.
Config read_config(Settings& file, const Family& family);

}  // namespace snell::models
