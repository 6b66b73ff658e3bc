// What a model's files say about choosing its tokens, under the names and with the meanings of
// transformers' GenerationConfig. docs/models.md lists the settings.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace snell::models {

class Settings;

struct GenerationConfig {
  bool do_sample = false;
  double temperature = 1;
  int64_t top_k = 0;
  double top_p = 1;
  double min_p = 0;
  double typical_p = 1;
  double epsilon_cutoff = 0;
  double eta_cutoff = 0;

  double repetition_penalty = 1;
  double presence_penalty = 0;  ///< These two have OpenAI's meanings; transformers lacks them.
  double frequency_penalty = 0;
  int64_t no_repeat_ngram_size = 0;
  /// Added to the logit of a sequence's last token, when the text ends with its other tokens.
  std::map<std::vector<int32_t>, double> sequence_bias;
  std::vector<std::vector<int32_t>> bad_words_ids;
  std::vector<int32_t> suppress_tokens;
  std::vector<int32_t> begin_suppress_tokens;
  std::optional<int32_t> forced_bos_token_id;
  std::optional<int32_t> forced_eos_token_id;

  std::optional<int64_t> min_length;  ///< Of the prompt and the answer together, as is max_length.
  std::optional<int64_t> max_length;
  std::optional<int64_t> min_new_tokens;
  std::optional<int64_t> max_new_tokens;
  std::vector<std::string> stop_strings;
  std::vector<int32_t> eos_ids;  ///< From both files.

  /// The errors for settings that are not supported, or empty. They are raised only when tokens are
  /// generated in a way that the setting would change, so such a model can still score a text.
  struct Refusals {
    std::string always;
    std::string when_sampling;
    std::string with_own_penalty;  ///< Unless the caller gives a repetition penalty.
  } refusals;
};

/// Throws Error for a value of the wrong type, or out of range.
GenerationConfig read_generation_config(const Settings& file, int64_t vocabulary);

}  // namespace snell::models
