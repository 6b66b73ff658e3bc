#include "generation_config.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "settings.hpp"

namespace snell::models {
namespace {

std::optional<int64_t> read_whole_number(const Settings& file, const std::string& name) {
  if (!file.has(name)) return std::nullopt;
  // No context or vocabulary is larger, so any greater number means the same.
  return file.unbounded(name) > INT32_MAX ? INT32_MAX : file.integers(name)[0];
}

double read_share(const Settings& file, const std::string& name, double fallback) {
  const double value = file.number(name, fallback);
  if (value < 0 || value > 1) throw file.refusal(name, "but must be from 0 to 1");
  return value;
}

/// At least one, and all of them in the vocabulary.
std::vector<int32_t> read_token_ids(const Settings& file, const std::string& name,
                                    int64_t vocabulary) {
  std::vector<int32_t> ids = file.integers(name);
  if (ids.empty()) throw file.error(name + " has no token ids");
  if (std::ranges::min(ids) < 0 || std::ranges::max(ids) >= vocabulary) {
    throw file.refusal(name, fmt::format("but token ids are from 0 to {}", vocabulary - 1));
  }
  return ids;
}

void read_filters(const Settings& file, GenerationConfig& result) {
  result.do_sample = file.flag("do_sample");
  result.temperature = file.number("temperature", 1);
  // Files that are written for vLLM or llama.cpp turn it off with -1.
  result.top_k = std::max<int64_t>(read_whole_number(file, "top_k").value_or(0), 0);
  result.top_p = file.number("top_p", 1);
  result.min_p = read_share(file, "min_p", 0);
  result.typical_p = file.positive("typical_p", 1);
  // transformers applies these two only strictly between 0 and 1.
  const auto cutoff = [&](const char* name) {
    const double value = file.number(name, 0);
    return value > 0 && value < 1 ? value : 0;
  };
  result.epsilon_cutoff = cutoff("epsilon_cutoff");
  result.eta_cutoff = cutoff("eta_cutoff");
}

void read_token_rules(const Settings& file, int64_t vocabulary, GenerationConfig& result) {
  const bool is_penalty_off = file.number("penalty_last_n", -1) == 0;  // llama.cpp's setting
  result.repetition_penalty = is_penalty_off ? 1 : file.positive("repetition_penalty", 1);
  const auto penalty = [&](const char* name) {
    const double value = file.number(name, 0);
    if (std::abs(value) > 2) throw file.refusal(name, "but must be from -2 to 2");
    return value;
  };
  result.presence_penalty = penalty("presence_penalty");
  result.frequency_penalty = penalty("frequency_penalty");
  result.no_repeat_ngram_size = read_whole_number(file, "no_repeat_ngram_size").value_or(0);
  for (const std::string& pair : file.items("sequence_bias")) {
    const std::vector<std::string> parts = file.items(pair);
    if (parts.size() != 2) throw file.refusal(pair, "but must be a list of token ids and a bias");
    const bool is_ban = file.unbounded(parts[1]) == -INFINITY;
    result.sequence_bias[read_token_ids(file, parts[0], vocabulary)] =
        is_ban ? -INFINITY : file.number(parts[1]);
  }
  for (const std::string& word : file.items("bad_words_ids")) {
    result.bad_words_ids.push_back(read_token_ids(file, word, vocabulary));
  }
  result.suppress_tokens = file.integers("suppress_tokens");
  result.begin_suppress_tokens = file.integers("begin_suppress_tokens");
  const auto forced = [&](const char* name) {
    return file.has(name) ? std::optional(read_token_ids(file, name, vocabulary)[0]) : std::nullopt;
  };
  result.forced_bos_token_id = forced("forced_bos_token_id");
  result.forced_eos_token_id = forced("forced_eos_token_id");
}

void read_endings(const Settings& file, GenerationConfig& result) {
  result.min_length = read_whole_number(file, "min_length");
  result.min_new_tokens = read_whole_number(file, "min_new_tokens");
  result.max_length = read_whole_number(file, "max_length");
  // Older versions of transformers wrote their default of 20 into config.json.
  if (file.has("model_type") && result.max_length == 20) result.max_length.reset();
  result.max_new_tokens = read_whole_number(file, "max_new_tokens");
  if (result.max_new_tokens.value_or(1) < 1)
    throw file.refusal("max_new_tokens", "but must be above 0");
  result.stop_strings = file.texts("stop_strings");
  result.eos_ids = file.integers("eos_token_id");
}

GenerationConfig::Refusals find_refusals(const Settings& file, const GenerationConfig& config) {
  GenerationConfig::Refusals refusals;
  const auto refuse = [&](std::string& refusal, const char* name, bool is_in_use) {
    if (is_in_use) refusal = file.refusal(name, "which is not supported").what();
  };
  for (const auto& [name, neutral] : {std::pair{"num_beams", 1},
                                      {"num_return_sequences", 1},
                                      {"guidance_scale", 1},
                                      {"encoder_repetition_penalty", 1},
                                      {"encoder_no_repeat_ngram_size", 0}}) {
    refuse(refusals.always, name, file.number(name, neutral) != neutral);
  }
  for (const char* name : {"exponential_decay_length_penalty", "watermarking_config", "max_time",
                           "dola_layers", "constraints", "force_words_ids"}) {
    refuse(refusals.always, name, file.has(name));
  }
  for (const char* name : {"forced_bos_token_id", "forced_eos_token_id"}) {
    refuse(refusals.always, name, file.integers(name).size() > 1);
  }
  refuse(refusals.always, "token_healing", file.flag("token_healing"));
  refuse(refusals.always, "penalty_alpha",
         file.number("penalty_alpha", 0) > 0 && !config.do_sample && config.top_k != 1);
  refuse(refusals.when_sampling, "top_h", file.has("top_h"));

  // These are llama.cpp's, which a GGUF file may hold.
  refuse(refusals.when_sampling, "sampler_sequence", file.has("sampler_sequence"));
  for (const char* name : {"xtc_probability", "mirostat"}) {
    refuse(refusals.when_sampling, name, file.number(name, 0) != 0);
  }
  refuse(refusals.with_own_penalty, "penalty_last_n",
         file.number("penalty_last_n", 0) > 0 && config.repetition_penalty != 1);
  return refusals;
}

}  // namespace

GenerationConfig read_generation_config(const Settings& file, int64_t vocabulary) {
  GenerationConfig result;
  read_filters(file, result);
  read_token_rules(file, vocabulary, result);
  read_endings(file, result);
  result.refusals = find_refusals(file, result);
  return result;
}

}  // namespace snell::models
