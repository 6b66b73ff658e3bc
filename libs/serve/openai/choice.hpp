// One of an answer's choices: its tokens as text, calls and log-probabilities, and those as JSON.
#pragma once

#include "formats/json.hpp"
#include "serve/openai/request.hpp"

namespace snell::serve {

class Choice {
 public:
  /// The arguments must outlive it.
  Choice(const CompletionRequest& request, size_t index, const std::optional<Tokenizer>& tokenizer);

  void push(NextToken token);
  bool is_finished() const { return finish_reason_ != nullptr; }
  /// Whether `take` has anything to show.
  bool has_news() const;
  /// What has come since the last call, as a member of "choices": whole, or for a stream.
  OrderedJson take();

 private:
  OrderedJson take_message();
  OrderedJson chat_logprobs() const;
  OrderedJson completion_logprobs();
  std::string bytes_of(int32_t id) const;
  std::string spelling_of(int32_t id) const;

  const CompletionRequest& request_;
  size_t index_;
  const std::optional<Tokenizer>& tokenizer_;
  bool has_logprobs_;
  std::optional<TextStream> stream_;
  ToolCallReader reader_;

  std::string text_;
  std::vector<NextToken> tokens_;
  std::vector<ToolCall> calls_;
  const char* finish_reason_ = nullptr;
  bool has_role_ = false;
  size_t calls_taken_ = 0;
  size_t characters_taken_ = 0;
};

/// `prefix` and 24 random hexadecimal digits.
std::string fresh_id(std::string_view prefix);

}  // namespace snell::serve
