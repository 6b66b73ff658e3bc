// Choosing a token for each row of a batch's logits, each by its own settings, on the device.
//
// Penalties, masks, filters and log-probabilities are programs of their own, so a step pays only
// for what one of its rows asks for.
#pragma once

#include <span>

#include "sampling.hpp"
#include "snell/batched_model.hpp"

namespace snell::models {

inline constexpr int64_t largest_batch = 1024;

struct Draw {
  Sampling sampling;
  uint64_t seed = 0;
  int64_t position = 0;  ///< With the seed, it decides the noise: the batch plays no part.
  float presence_penalty = 0;
  float frequency_penalty = 0;
  /// The sequence's row in the tables of biases and counts. Row 0 has only zeros.
  int32_t table_row = 0;
  /// A token of the answer that the counts do not have yet. The draw adds it, for good.
  std::optional<int32_t> uncounted;
  std::optional<int> logprobs;
};

class BatchSampler {
 public:
  /// `config` must outlive it.
  BatchSampler(int64_t max_batch, const Config& config, CompileOptions options);

  void compile();
  /// These two are for masks, and for `score`. They may run while another thread samples.
  void compile_masking();
  void compile_ranking();
  /// These two write a row, from 1 to `max_batch`, of a table of `TokenHistory`.
  void set_biases(int32_t row, const std::vector<float>& values) {
    write_row(biases_, row, values);
  }
  void set_counts(int32_t row, const std::vector<float>& values) {
    write_row(counts_, row, values);
  }
  /// Fills in the ids and log-probabilities. `logits` is on the device, with a row for each draw.
  /// `masks` is on the host, with a row of bits for each: the tokens that its constraint allows.
  std::vector<NextToken> sample(const Buffer& logits, std::span<const Draw> draws,
                                const std::optional<Buffer>& masks);
  /// Of each of `ids`, under its row of `logits`.
  std::vector<TokenLogprob> score(const Buffer& logits, std::span<const int32_t> ids,
                                  int alternatives) const;

 private:
  Tensor logits_input(Graph& graph) const;
  Graph penalising_graph() const;
  Graph choosing_graph(const Filters& filters) const;
  Graph scoring_graph() const;
  Buffer settings_of(std::span<const Draw> draws) const;
  void write_row(const Buffer& table, int32_t row, const std::vector<float>& values) const;

  int64_t max_batch_;
  const Config& config_;
  int64_t vocabulary_ = config_.vocabulary;
  CompileOptions options_;
  Device device_ = options_.device.value();
  Buffer biases_{DType::F32, {(max_batch_ + 1) * vocabulary_}, device_};
  Buffer counts_{DType::F32, {(max_batch_ + 1) * vocabulary_}, device_};
  Buffer penalised_{DType::F32, {max_batch_, vocabulary_}, device_};
  Buffer masked_;
  Program penalising_;
  Program masking_;
  Program choosing_;
  Program filtering_;  ///< Chooses too.
  Program scoring_;
  Program ranking_;  ///< Finds only the likeliest alternative, which is far cheaper.
};

}  // namespace snell::models
