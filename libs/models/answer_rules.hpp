// The rules that one answer follows: how long it may be, and which tokens are biased, banned or
// forced at each step.
//
// They are worked out on the host, and reach the device as a table with a bias for each token. The
// table is written again only when it changes, which under most settings is never.
#pragma once

#include <span>

#include "config.hpp"
#include "snell/batched_model.hpp"

namespace snell::models {

class AnswerRules {
 public:
  /// `config` must outlive it. Of `options` it reads the lengths, the biases and the stop tokens.
  AnswerRules(const Config& config, int64_t prompt_tokens, const SequenceOptions& options);

  /// The caller's limit, or else the model's, if there is one.
  std::optional<int64_t> max_tokens() const { return max_tokens_; }
  /// Whether any step may have a bias.
  bool has_biases() const;
  /// Whether the table that follows `length` tokens may differ from that of the step before.
  bool may_change_at(int64_t length) const;

  /// The table for the step after `tokens`, which are the prompt and the answer so far. A token
  /// that is banned has minus infinity.
  std::vector<float> biases(std::span<const int32_t> tokens);
  /// The same, but only if it differs from the last one that was returned.
  std::optional<std::vector<float>> changed_biases(std::span<const int32_t> tokens);

  /// The table of `TokenHistory::counts` after `tokens`.
  std::vector<float> counts(std::span<const int32_t> tokens) const;

 private:
  /// What holds for one step, on top of the fixed biases.
  struct Step {
    std::map<int32_t, double> biases;
    std::optional<int32_t> forced;

    bool operator==(const Step&) const = default;
  };

  /// The part of `step_after` that depends only on the number of tokens.
  Step step_at(int64_t length) const;
  Step step_after(std::span<const int32_t> tokens) const;

  const GenerationConfig* settings_;
  int64_t vocabulary_;
  int64_t prompt_tokens_;
  std::optional<int64_t> max_tokens_;
  int64_t min_length_;               ///< Of the prompt and the answer, before an EOS may come.
  std::vector<int32_t> ending_ids_;  ///< Each EOS and stop token.
  std::map<int32_t, double> fixed_biases_;
  /// As `GenerationConfig::sequence_bias`, for sequences of several tokens.
  std::map<std::vector<int32_t>, double> sequence_biases_;
  Step last_step_;
};

}  // namespace snell::models
