#include "answer_rules.hpp"

#include <algorithm>
#include <limits>

namespace snell::models {
namespace {

constexpr double banned = -std::numeric_limits<double>::infinity();

std::optional<int64_t> limit_of_model(const GenerationConfig& settings, int64_t prompt_tokens) {
  if (settings.max_new_tokens) return settings.max_new_tokens;
  // A max_length that the prompt has passed already would leave no answer at all.
  if (settings.max_length.value_or(0) > prompt_tokens) return *settings.max_length - prompt_tokens;
  return std::nullopt;
}

int64_t least_length(const GenerationConfig& settings, int64_t prompt_tokens) {
  if (!settings.min_new_tokens) return settings.min_length.value_or(0);
  return *settings.min_new_tokens > 0 ? prompt_tokens + *settings.min_new_tokens : 0;
}

bool text_ends_with(std::span<const int32_t> tokens, std::span<const int32_t> end) {
  return tokens.size() >= end.size() && std::ranges::equal(tokens.last(end.size()), end);
}

}  // namespace

AnswerRules::AnswerRules(const Config& config, int64_t prompt_tokens,
                         const SequenceOptions& options)
    : settings_(&config.generation),
      vocabulary_(config.vocabulary),
      prompt_tokens_(prompt_tokens),
      max_tokens_(options.max_tokens ? options.max_tokens
                                     : limit_of_model(*settings_, prompt_tokens)),
      min_length_(least_length(*settings_, prompt_tokens)),
      ending_ids_(options.stop_token_ids),
      fixed_biases_(options.logit_bias) {
  if (options.min_tokens > 0)
    min_length_ = std::max(min_length_, prompt_tokens + options.min_tokens);
  ending_ids_.insert(ending_ids_.end(), settings_->eos_ids.begin(), settings_->eos_ids.end());
  const auto add = [&](const std::vector<int32_t>& sequence, double bias) {
    (sequence.size() == 1 ? fixed_biases_[sequence[0]] : sequence_biases_[sequence]) += bias;
  };
  for (const auto& [sequence, bias] : settings_->sequence_bias) add(sequence, bias);
  for (const std::vector<int32_t>& word : settings_->bad_words_ids) {
    const bool is_eos = word.size() == 1 && std::ranges::count(settings_->eos_ids, word[0]) > 0;
    if (!is_eos) add(word, banned);
  }
  for (const int32_t id : settings_->suppress_tokens) fixed_biases_[id] = banned;
}

bool AnswerRules::has_biases() const {
  return !fixed_biases_.empty() || !sequence_biases_.empty() || min_length_ > 0 ||
         settings_->no_repeat_ngram_size > 0 || !settings_->begin_suppress_tokens.empty() ||
         settings_->forced_bos_token_id || settings_->forced_eos_token_id;
}

bool AnswerRules::may_change_at(int64_t length) const {
  return !sequence_biases_.empty() || settings_->no_repeat_ngram_size > 0 ||
         step_at(length) != step_at(length - 1);
}

AnswerRules::Step AnswerRules::step_at(int64_t length) const {
  Step step;
  const auto ban = [&](const std::vector<int32_t>& ids) {
    for (const int32_t id : ids) step.biases[id] = banned;
  };
  const int64_t answered = length - prompt_tokens_;
  const bool starts_with_bos = prompt_tokens_ == 1 && settings_->forced_bos_token_id;
  if (length < min_length_) ban(ending_ids_);
  if (answered == (starts_with_bos ? 1 : 0)) ban(settings_->begin_suppress_tokens);
  if (length == 1) step.forced = settings_->forced_bos_token_id;
  if (settings_->forced_eos_token_id && answered + 1 == max_tokens_) {
    step.forced = settings_->forced_eos_token_id;
  }
  return step;
}

AnswerRules::Step AnswerRules::step_after(std::span<const int32_t> tokens) const {
  Step step = step_at(std::ssize(tokens));
  const auto bias_last_token = [&](std::span<const int32_t> sequence, double bias) {
    if (text_ends_with(tokens, sequence.first(sequence.size() - 1))) {
      step.biases[sequence.back()] += bias;
    }
  };
  for (const auto& [sequence, bias] : sequence_biases_) bias_last_token(sequence, bias);
  const int64_t size = settings_->no_repeat_ngram_size;
  for (int64_t start = 0; size > 0 && start + size <= std::ssize(tokens); start++) {
    bias_last_token(tokens.subspan(start, size), banned);
  }
  return step;
}

std::vector<float> AnswerRules::biases(std::span<const int32_t> tokens) {
  last_step_ = step_after(tokens);
  std::vector<float> table(vocabulary_);
  for (const auto* part : {&fixed_biases_, &last_step_.biases}) {
    for (const auto& [id, bias] : *part) {
      // As in transformers, a file may suppress tokens that the model does not have.
      if (id >= 0 && id < vocabulary_) table[id] += static_cast<float>(bias);
    }
  }
  if (last_step_.forced) {
    std::ranges::fill(table, static_cast<float>(banned));
    table[*last_step_.forced] = 0;
  }
  return table;
}

std::optional<std::vector<float>> AnswerRules::changed_biases(std::span<const int32_t> tokens) {
  if (step_after(tokens) == last_step_) return std::nullopt;
  return biases(tokens);
}

std::vector<float> AnswerRules::counts(std::span<const int32_t> tokens) const {
  std::vector<float> table(vocabulary_);
  for (const int32_t id : tokens.first(prompt_tokens_)) table[id] = 0.5;
  for (const int32_t id : tokens.subspan(prompt_tokens_)) table[id] += 1;
  return table;
}

}  // namespace snell::models
