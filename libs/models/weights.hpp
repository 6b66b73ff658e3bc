// A model's weights, put on the device once and shared by all of its programs.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "config.hpp"
#include "matrix_maker.hpp"
#include "snell/formats.hpp"

namespace snell::models {

inline constexpr const char* embedding_name = "model.embed_tokens.weight";

/// The checkpoint's name for the matrix that gives the logits.
inline const char* head_name(const Config& config) {
  return config.tied_embeddings ? embedding_name : "lm_head.weight";
}

/// How weights are held.
struct WeightFormat {
  DType dtype = DType::F32;
  Quantization quantization = Quantization::None;
};

/// By the checkpoint's names. Matrices are [out, in].
using Weights = std::map<std::string, Weight>;

/// The tensors that a model needs, found and checked but not yet loaded.
class WeightSource {
 public:
  /// With no checkpoint the weights are random.
  WeightSource(const Config& config, const std::optional<Checkpoint>& checkpoint);

  /// The type that the embedding is stored in; none for random weights.
  std::optional<DType> dtype() const;
  /// The memory that `load` will take. Weights that are used straight from the file take none.
  double bytes_needed(const WeightFormat& format, const Device& device) const;
  Weights load(const WeightFormat& format, const Device& device) const;

 private:
  struct Entry {
    std::vector<int64_t> shape;
    std::optional<StoredWeight> stored;  ///< A vector has only `values`.
    Role role = Role::Other;
    int64_t layer = 0;
  };
  std::map<std::string, Entry> entries_;
  int64_t layers_;
};

/// What one decode step reads of the weights.
double bytes_read_per_token(const Weights& weights, const Config& config);

}  // namespace snell::models
