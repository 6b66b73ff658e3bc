// Choosing a token for each row of a batch's logits, each by its own settings, on the device.
//
// Penalties, filters and log-probabilities are programs of their own, so a step pays only for what
// one of its rows asks for.
#pragma once

#include <map>
#include <span>

#include "sampling.hpp"
#include "snell/batched_model.hpp"

namespace snell::models {

inline constexpr int64_t largest_batch = 1024;

struct Draw {
  Sampling sampling;
  uint64_t seed = 0;
  int64_t position = 0;  ///< With the seed, it decides the noise: the batch plays no part.
  /// The row of biases that is added to the logits; 0 has none. Before that, `change` is added to
  /// its element `changed`, for good.
  int32_t biases = 0;
  int32_t changed = 0;
  float change = 0;
  std::optional<int> logprobs;
};

class BatchSampler {
 public:
  BatchSampler(int64_t max_batch, int64_t vocabulary, CompileOptions options);

  void compile();
  /// `row` is from 1 to `max_batch`. Tokens that are not named have none.
  void set_biases(int32_t row, const std::map<int32_t, double>& biases);
  /// Fills in the ids and log-probabilities. `logits` is on the device, with a row for each draw.
  std::vector<NextToken> sample(const Buffer& logits, std::span<const Draw> draws);

 private:
  Tensor logits_input(Graph& graph) const;
  Graph biasing_graph() const;
  Graph choosing_graph(const Filters& filters) const;
  Graph scoring_graph() const;
  Buffer settings_of(std::span<const Draw> draws) const;

  int64_t max_batch_;
  int64_t vocabulary_;
  CompileOptions options_;
  Device device_ = options_.device.value();
  Buffer biases_{DType::F32, {(max_batch_ + 1) * vocabulary_}, device_};
  Buffer biased_{DType::F32, {max_batch_, vocabulary_}, device_};
  Program biasing_;
  Program choosing_;
  Program filtering_;  ///< Chooses too.
  Program scoring_;
};

}  // namespace snell::models
