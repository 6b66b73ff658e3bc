// One prompt and its answer, as the scheduler keeps them.
#pragma once

#include "answer_rules.hpp"
#include "constraint/matcher.hpp"
#include "lookup.hpp"
#include "page_pool.hpp"
#include "sampler.hpp"

namespace snell::models {

struct Sequence {
  uint64_t number = 0;
  SequenceOptions options;
  AnswerRules rules;
  Draw draw;
  std::vector<int32_t> tokens;  ///< The prompt, then the answer. Decode takes the last.
  int64_t prompt_tokens = 0;
  int64_t computed = 0;  ///< Tokens whose keys and values are in its pages.
  std::optional<int64_t> reused;
  PageTable table;
  StateHolding states;             ///< In a recurrent model.
  int64_t fork = 0;                ///< Tokens in the whole pages that an earlier prompt had too.
  bool is_short = false;           ///< Whether its prompt may overtake a long one.
  std::optional<TextStream> text;  ///< Watches for the model's stop strings, if it has any.
  std::unique_ptr<constraint::Matcher> matcher;
  std::vector<TokenLogprob> prompt_logprobs;  ///< Those so far, until they are delivered.
  /// While its next token is being sampled: that token's row in `Engine::chosen`.
  std::optional<int32_t> awaited_row;
  /// The number of the last step that left it out. At first, that of the step before it started.
  int64_t last_sat_out = 0;
  Lookup lookup{static_cast<size_t>(prompt_tokens)};
  Odds draft_odds{0.7};  ///< Of the draft model's tokens.

  std::span<const int32_t> answer() const { return std::span(tokens).subspan(prompt_tokens); }
  int64_t unread() const { return std::ssize(tokens) - 1 - computed; }
  /// Of the token that the next step to be launched will take.
  int64_t next_position() const { return std::ssize(tokens) - (awaited_row ? 0 : 1); }
  /// How many more it may get. The last needs no place in the context.
  int64_t tokens_left(int64_t context) const {
    return std::min(context + 1 - std::ssize(tokens),
                    rules.max_tokens().value_or(context) - std::ssize(answer()));
  }
  bool wants_answer() const { return options.max_tokens != 0; }
  /// Whether its prompt needs logits, which a page from the cache lacks.
  bool is_being_scored() const { return options.prompt_logprobs && answer().empty(); }
  /// The tokens whose pages may come from the cache.
  std::span<const int32_t> reusable() const {
    return std::span(tokens).first(is_being_scored() ? prompt_logprobs.size() : tokens.size() - 1);
  }
  bool needs_tables() const {
    return rules.has_biases() || draw.sampling.repetition_penalty != 1 ||
           draw.presence_penalty != 0 || draw.frequency_penalty != 0;
  }
};

}  // namespace snell::models
