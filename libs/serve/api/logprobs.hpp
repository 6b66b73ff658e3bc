// Log-probabilities as JSON, in the three shapes that clients read.
#pragma once

#include "formats/json.hpp"
#include "snell/batched_model.hpp"

namespace snell::serve {

class LogprobWriter {
 public:
  /// `tokenizer` must outlive it.
  explicit LogprobWriter(const std::optional<Tokenizer>& tokenizer) : tokenizer_(tokenizer) {}

  OrderedJson for_chat(std::span<const NextToken> tokens) const;
  /// Those of the `echoed` prompt, which may be empty, and then of the tokens. It counts the
  /// characters from one call to the next, for `text_offset`.
  OrderedJson for_completion(std::span<const int32_t> echoed, std::span<const TokenLogprob> scores,
                             std::span<const NextToken> tokens, size_t alternatives);
  /// As vLLM's `prompt_logprobs`.
  OrderedJson for_prompt(std::span<const int32_t> prompt, std::span<const TokenLogprob> scores,
                         size_t alternatives) const;

 private:
  std::string bytes_of(int32_t id) const;
  std::string spelling_of(int32_t id) const;

  const std::optional<Tokenizer>& tokenizer_;
  size_t characters_ = 0;
};

}  // namespace snell::serve
