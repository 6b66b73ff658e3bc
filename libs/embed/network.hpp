// The transformer at the start of an embedder or a reranker: an encoder, or a language model's
// decoder. It is made from config.json alone, so a model that is refused costs no download.
#pragma once

#include "embed/batch.hpp"
#include "models/weights.hpp"
#include "snell/nn/config.hpp"

namespace snell::embed {

/// What is wanted of a network, in f32.
enum class Wanted : uint8_t {
  EveryToken,  ///< The last layer's output: [texts, tokens, width].
  FirstToken,  ///< The same, but it need not go past the first token.
  Score,       ///< The logit of a head for sequence classification: [texts, 1].
};

struct WeightPlan {
  std::optional<Checkpoint> checkpoint;  ///< Without one, the weights are random.
  models::WeightFormat format;
  Device device;
};

struct Network {
  int64_t width;
  int64_t vocabulary;
  int64_t token_types;  ///< 0 if it ignores them.
  int64_t max_tokens;
  /// Loads the weights, and adds the network to the batch's graph.
  std::function<Tensor(const Batch&, const WeightPlan&)> build;
};

bool is_encoder(const nn::Config& config);
bool classifies_sequences(const nn::Config& config);

Network encoder_network(const nn::Config& config, Wanted wanted);
/// Throws Error if no family of decoders, and so no family at all, has the model's type.
Network decoder_network(const std::filesystem::path& config_file, Wanted wanted);

/// "bert, roberta" and so on.
std::string encoder_types();

}  // namespace snell::embed
