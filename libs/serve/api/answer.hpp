// One sequence's tokens as an answer: its thinking, its text and its calls.
#pragma once

#include <utility>

#include "serve/api/task.hpp"

namespace snell::serve {

enum class Ending : uint8_t { None, Stop, Length, Calls };

/// What an answer has gained since the last time that it was looked at.
struct News {
  std::vector<Piece> pieces;
  std::vector<NextToken> tokens;
  std::vector<TokenLogprob> prompt_logprobs;
  Ending ending = Ending::None;
  std::string stop;  ///< The stop string that has ended it, if one has.
};

class Answer {
 public:
  /// The arguments must outlive it.
  Answer(const Task& task, const Prompt& prompt, const std::optional<Tokenizer>& tokenizer);

  /// Throws HttpError if a call has been streamed that must not be made.
  void push(NextToken token);
  bool is_finished() const { return is_finished_; }
  bool is_thinking() const { return reader_.is_thinking(); }
  bool has_news() const { return !news_.tokens.empty() || news_.ending != Ending::None; }
  News take_news() { return std::exchange(news_, {}); }

 private:
  std::string text_of(const NextToken& token);

  const std::optional<Tokenizer>& tokenizer_;
  std::optional<TextStream> stream_;
  AnswerReader reader_;
  News news_;
  bool is_finished_ = false;
};

}  // namespace snell::serve
