#include "serve/openai/choice.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <utility>

#include "serve/http/http.hpp"

namespace snell::serve {
namespace {

/// JSON has no infinity, and OpenAI writes this for a token that is all but impossible.
float finite_logprob(float logprob) { return std::isfinite(logprob) ? logprob : -9999; }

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

std::string Choice::take() {
  std::string json = fmt::format(R"({{"index":{},)", index_);
  json += request_.is_chat ? take_message() : R"("text":)" + json_string(text_);
  json += fmt::format(R"(,"logprobs":{},"finish_reason":{})",
                      !has_logprobs_     ? "null"
                      : request_.is_chat ? chat_logprobs()
                                         : completion_logprobs(),
                      finish_reason_ ? json_string(finish_reason_) : "null");
  if (request_.return_token_ids) {
    std::string ids;
    for (const NextToken& token : tokens_) append_item(ids, std::to_string(token.id));
    json += R"(,"token_ids":[)" + ids + "]";
  }
  text_.clear();
  tokens_.clear();
  return json + "}";
}

std::string Choice::take_message() {
  std::string calls;
  for (const auto& [name, arguments] : std::exchange(calls_, {})) {
    const std::string index = request_.stream ? fmt::format(R"("index":{},)", calls_taken_) : "";
    append_item(calls,
                fmt::format(R"({{{}"id":"{}","type":"function","function":{{"name":{},)"
                            R"("arguments":{}}}}})",
                            index, fresh_id("call_"), json_string(name), json_string(arguments)));
    calls_taken_++;
  }
  std::string members = std::exchange(has_role_, true) ? "" : R"("role":"assistant")";
  append_item(members,
              R"("content":)" + (text_.empty() && calls_taken_ > 0 ? "null" : json_string(text_)));
  if (!calls.empty()) append_item(members, R"("tool_calls":[)" + calls + "]");
  return fmt::format(R"("{}":{{{}}})", request_.stream ? "delta" : "message", members);
}

std::string Choice::bytes_of(int32_t id) const {
  return tokenizer_ ? tokenizer_->token_bytes(id) : "";
}

/// As a JSON string. Tokens that are no text by themselves must still differ, since they are keys.
std::string Choice::spelling_of(int32_t id) const {
  const std::string bytes = bytes_of(id);
  if (bytes.empty()) return fmt::format(R"("token_id:{}")", id);
  std::string json = json_string(bytes);
  if (json.find("\uFFFD") == json.npos) return json;
  json = "\"bytes:";
  for (const unsigned char byte : bytes) json += fmt::format(R"(\\x{:02x})", byte);
  return json + '"';
}

std::string Choice::chat_logprobs() const {
  const auto members = [&](int32_t id, float logprob) {
    std::string bytes;
    for (const unsigned char byte : bytes_of(id)) append_item(bytes, std::to_string(byte));
    return fmt::format(R"("token":{},"logprob":{},"bytes":[{}])", spelling_of(id),
                       finite_logprob(logprob), bytes);
  };
  std::string content;
  for (const NextToken& token : tokens_) {
    if (token.is_eos) continue;
    std::string top;
    for (const auto& [id, logprob] : token.alternatives) {
      append_item(top, "{" + members(id, logprob) + "}");
    }
    append_item(content, fmt::format(R"({{{},"top_logprobs":[{}]}})",
                                     members(token.id, token.logprob), top));
  }
  return R"({"content":[)" + content + "]}";
}

std::string Choice::completion_logprobs() {
  std::string tokens, logprobs, tops, offsets;
  for (NextToken& token : tokens_) {
    append_item(tokens, spelling_of(token.id));
    append_item(logprobs, fmt::format("{}", finite_logprob(token.logprob)));
    const auto is_chosen = [&](const auto& other) { return other.first == token.id; };
    if (std::ranges::none_of(token.alternatives, is_chosen)) {
      token.alternatives.emplace_back(token.id, token.logprob);
    }
    std::string top;
    for (const auto& [id, logprob] : token.alternatives) {
      append_item(top, fmt::format("{}:{}", spelling_of(id), finite_logprob(logprob)));
    }
    append_item(tops, "{" + top + "}");
    append_item(offsets, std::to_string(characters_taken_));
    characters_taken_ +=
        std::ranges::count_if(bytes_of(token.id), [](char c) { return (c & 0xC0) != 0x80; });
  }
  return fmt::format(
      R"({{"tokens":[{}],"token_logprobs":[{}],"top_logprobs":[{}],"text_offset":[{}]}})", tokens,
      logprobs, tops, offsets);
}

}  // namespace snell::serve
