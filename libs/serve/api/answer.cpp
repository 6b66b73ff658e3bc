#include "serve/api/answer.hpp"

namespace snell::serve {

Answer::Answer(const Task& task, const Prompt& prompt, const std::optional<Tokenizer>& tokenizer)
    : tokenizer_(tokenizer), reader_(task.syntax, task.stream) {
  if (tokenizer) stream_.emplace(*tokenizer, task.stop, prompt);
}

std::string Answer::text_of(const NextToken& token) {
  if (!stream_) return "";
  const bool has_text = token.has_token && !token.is_eos;
  std::string text = has_text ? stream_->push(token.id) : "";
  if (has_text && !stream_->stopped() && tokenizer_->is_special(token.id)) {
    const std::string special = tokenizer_->decode({&token.id, 1}, /*skip_special_tokens=*/false);
    if (reader_.wants(special)) text += stream_->finish() + special;
  }
  return token.finish_reason ? text + stream_->finish() : text;
}

void Answer::push(NextToken token) {
  const std::string text = text_of(token);
  const bool has_stop_string = stream_ && stream_->stopped();
  const bool has_stopped = has_stop_string || token.finish_reason == FinishReason::Stop;
  is_finished_ = has_stopped || token.finish_reason;
  reader_.push(text, is_finished_, news_.pieces);
  if (reader_.has_false_call())
    throw HttpError(500, "the model wrote a call of a tool, and then took it back");
  if (is_finished_) {
    const bool has_calls = reader_.calls() > 0;
    news_.ending = has_calls && (has_stopped || reader_.has_every_call()) ? Ending::Calls
                   : has_stopped                                          ? Ending::Stop
                                                                          : Ending::Length;
  }
  if (has_stop_string) news_.stop = stream_->stop();
  if (!token.prompt_logprobs.empty())
    news_.prompt_logprobs = std::exchange(token.prompt_logprobs, {});
  if (token.has_token) news_.tokens.push_back(std::move(token));
}

}  // namespace snell::serve
