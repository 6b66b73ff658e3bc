#include "serve/openai/choice.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <utility>

namespace snell::serve {
namespace {

/// JSON has no infinity, and OpenAI writes this for a token that is all but impossible.
OrderedJson logprob_json(float logprob) {
  return json_number(std::isfinite(logprob) ? logprob : -9999);
}

}  // namespace

std::string fresh_id(std::string_view prefix) {
  std::random_device source;
  return fmt::format("{}{:08x}{:08x}{:08x}", prefix, source(), source(), source());
}

Choice::Choice(const CompletionRequest& request, size_t index,
               const std::optional<Tokenizer>& tokenizer)
    : request_(request),
      index_(index),
      tokenizer_(tokenizer),
      has_logprobs_(request.orders[index].options.logprobs.has_value()),
      reader_(request.tools, request.thinking) {
  if (!tokenizer) return;
  const std::vector<int32_t>& prompt = request.orders[index].prompt;
  stream_.emplace(*tokenizer, request.stop, prompt);
  if (request.echo) text_ = tokenizer->decode(prompt);
}

void Choice::push(NextToken token) {
  std::string text = stream_ && !token.is_eos ? stream_->push(token.id) : "";
  if (stream_ && token.finish_reason) text += stream_->finish();
  if (token.finish_reason) finish_reason_ = "length";
  const bool stopped = token.finish_reason == FinishReason::Stop || (stream_ && stream_->stopped());
  if (stopped) finish_reason_ = "stop";
  if (request_.tools.format != ToolFormat::None && tokenizer_->decode({&token.id, 1}).empty()) {
    text_ +=
        reader_.push_special(tokenizer_->decode({&token.id, 1}, /*skip_special_tokens=*/false));
  }
  text_ += reader_.push(text, is_finished(), calls_);
  const bool has_enough = !request_.parallel_tool_calls && !calls_.empty();
  if (has_enough) calls_.resize(1);
  if (has_enough || (stopped && !calls_.empty())) finish_reason_ = "tool_calls";
  tokens_.push_back(std::move(token));
}

bool Choice::has_news() const {
  const bool shows_tokens = has_logprobs_ || request_.return_token_ids || !tokenizer_;
  return !tokens_.empty() && (shows_tokens || is_finished() || !text_.empty() || !calls_.empty());
}

OrderedJson Choice::take() {
  OrderedJson choice = {{"index", index_}};
  if (request_.is_chat) {
    choice[request_.stream ? "delta" : "message"] = take_message();
  } else {
    choice["text"] = text_;
  }
  choice["logprobs"] = !has_logprobs_     ? OrderedJson()
                       : request_.is_chat ? chat_logprobs()
                                          : completion_logprobs();
  choice["finish_reason"] = finish_reason_ ? OrderedJson(finish_reason_) : OrderedJson();
  if (request_.return_token_ids) {
    OrderedJson& ids = choice["token_ids"] = OrderedJson::array();
    for (const NextToken& token : tokens_) ids.push_back(token.id);
  }
  text_.clear();
  tokens_.clear();
  return choice;
}

OrderedJson Choice::take_message() {
  OrderedJson message;
  if (!std::exchange(has_role_, true)) message["role"] = "assistant";
  const bool has_calls = calls_taken_ > 0 || !calls_.empty();
  message["content"] = text_.empty() && has_calls ? OrderedJson() : OrderedJson(text_);
  for (const auto& [name, arguments] : std::exchange(calls_, {})) {
    OrderedJson& call = message["tool_calls"].emplace_back();
    if (request_.stream) call["index"] = calls_taken_;
    call["id"] = fresh_id("call_");
    call["type"] = "function";
    call["function"] = {{"name", name}, {"arguments", arguments}};
    calls_taken_++;
  }
  return message;
}

std::string Choice::bytes_of(int32_t id) const {
  return tokenizer_ ? tokenizer_->token_bytes(id) : "";
}

/// Tokens that are no text by themselves must still differ, since they are keys.
std::string Choice::spelling_of(int32_t id) const {
  std::string bytes = bytes_of(id);
  if (bytes.empty()) return fmt::format("token_id:{}", id);
  if (json_text(bytes).find("\uFFFD") == std::string::npos) return bytes;
  std::string spelling = "bytes:";
  for (const unsigned char byte : bytes) spelling += fmt::format(R"(\x{:02x})", byte);
  return spelling;
}

OrderedJson Choice::chat_logprobs() const {
  const auto entry = [&](int32_t id, float logprob) -> OrderedJson {
    const std::string bytes = bytes_of(id);
    return {{"token", spelling_of(id)},
            {"logprob", logprob_json(logprob)},
            {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
  };
  OrderedJson::array_t content;
  for (const NextToken& token : tokens_) {
    if (token.is_eos) continue;
    OrderedJson& top = content.emplace_back(entry(token.id, token.logprob))["top_logprobs"] =
        OrderedJson::array();
    for (const auto& [id, logprob] : token.alternatives) top.push_back(entry(id, logprob));
  }
  return {{"content", std::move(content)}};
}

OrderedJson Choice::completion_logprobs() {
  OrderedJson::array_t tokens, logprobs, tops, offsets;
  for (NextToken& token : tokens_) {
    tokens.emplace_back(spelling_of(token.id));
    logprobs.push_back(logprob_json(token.logprob));
    const auto is_chosen = [&](const auto& other) { return other.first == token.id; };
    if (std::ranges::none_of(token.alternatives, is_chosen)) {
      token.alternatives.emplace_back(token.id, token.logprob);
    }
    OrderedJson& top = tops.emplace_back();
    for (const auto& [id, logprob] : token.alternatives)
      top[spelling_of(id)] = logprob_json(logprob);
    offsets.emplace_back(characters_taken_);
    characters_taken_ +=
        std::ranges::count_if(bytes_of(token.id), [](char c) { return (c & 0xC0) != 0x80; });
  }
  return {{"tokens", tokens},
          {"token_logprobs", logprobs},
          {"top_logprobs", tops},
          {"text_offset", offsets}};
}

}  // namespace snell::serve
