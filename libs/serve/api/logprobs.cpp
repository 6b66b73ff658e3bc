#include "serve/api/logprobs.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace snell::serve {
namespace {

using Alternatives = std::span<const std::pair<int32_t, float>>;

/// JSON has no infinity, and OpenAI writes this for a token that is all but impossible.
OrderedJson logprob_json(float logprob) {
  return json_number(std::isfinite(logprob) ? logprob : -9999);
}

Alternatives likeliest(Alternatives all, size_t count) {
  return all.first(std::min(count, all.size()));
}

}  // namespace

std::string LogprobWriter::bytes_of(int32_t id) const {
  return tokenizer_ ? tokenizer_->token_bytes(id) : "";
}

/// Tokens that are no text by themselves must still differ, since they are keys.
std::string LogprobWriter::spelling_of(int32_t id) const {
  std::string bytes = bytes_of(id);
  if (bytes.empty()) return fmt::format("token_id:{}", id);
  if (json_text(bytes).find("\uFFFD") == std::string::npos) return bytes;
  std::string spelling = "bytes:";
  for (const unsigned char byte : bytes) spelling += fmt::format(R"(\x{:02x})", byte);
  return spelling;
}

OrderedJson LogprobWriter::for_chat(std::span<const NextToken> tokens) const {
  const auto entry = [&](int32_t id, float logprob) -> OrderedJson {
    const std::string bytes = bytes_of(id);
    return {{"token", spelling_of(id)},
            {"logprob", logprob_json(logprob)},
            {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
  };
  OrderedJson::array_t content;
  for (const NextToken& token : tokens) {
    if (token.is_eos) continue;
    OrderedJson& top = content.emplace_back(entry(token.id, token.logprob))["top_logprobs"] =
        OrderedJson::array();
    for (const auto& [id, logprob] : token.alternatives) top.push_back(entry(id, logprob));
  }
  return {{"content", std::move(content)}};
}

OrderedJson LogprobWriter::for_completion(std::span<const int32_t> echoed,
                                          std::span<const TokenLogprob> scores,
                                          std::span<const NextToken> tokens, size_t alternatives) {
  OrderedJson::array_t spellings, logprobs, tops, offsets;
  const auto add = [&](int32_t id, std::optional<float> logprob, Alternatives others) {
    spellings.emplace_back(spelling_of(id));
    logprobs.push_back(logprob ? logprob_json(*logprob) : OrderedJson());
    OrderedJson& top = tops.emplace_back();
    // Of two tokens with one spelling, the likelier stays.
    for (const auto& [other, value] : likeliest(others, alternatives))
      top.emplace(spelling_of(other), logprob_json(value));
    if (logprob) top.emplace(spelling_of(id), logprob_json(*logprob));
    offsets.emplace_back(characters_);
    // A special token is no part of the text.
    if (!tokenizer_ || tokenizer_->decode({&id, 1}).empty()) return;
    characters_ += std::ranges::count_if(bytes_of(id), [](char c) { return (c & 0xC0) != 0x80; });
  };
  // Nothing comes before the first token, so it has no probability.
  if (!echoed.empty()) add(echoed[0], std::nullopt, {});
  for (size_t i = 1; i < echoed.size(); i++)
    add(echoed[i], scores[i - 1].logprob, scores[i - 1].alternatives);
  for (const NextToken& token : tokens) add(token.id, token.logprob, token.alternatives);
  return {{"tokens", std::move(spellings)},
          {"token_logprobs", std::move(logprobs)},
          {"top_logprobs", std::move(tops)},
          {"text_offset", std::move(offsets)}};
}

OrderedJson LogprobWriter::for_prompt(std::span<const int32_t> prompt,
                                      std::span<const TokenLogprob> scores,
                                      size_t alternatives) const {
  OrderedJson::array_t places(prompt.size());
  for (size_t i = 1; i < prompt.size(); i++) {
    const auto add = [&](int32_t id, float logprob, int64_t rank) {
      places[i].emplace(std::to_string(id), OrderedJson{{"logprob", logprob_json(logprob)},
                                                        {"rank", rank},
                                                        {"decoded_token", spelling_of(id)}});
    };
    const TokenLogprob& score = scores[i - 1];
    add(prompt[i], score.logprob, score.rank);
    int64_t rank = 0;
    for (const auto& [id, logprob] : likeliest(score.alternatives, alternatives))
      add(id, logprob, ++rank);
  }
  return places;
}

}  // namespace snell::serve
