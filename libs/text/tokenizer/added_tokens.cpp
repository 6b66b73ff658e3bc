#include "tokenizer/added_tokens.hpp"

#include <algorithm>

#include "unicode.hpp"

namespace snell::text {
namespace {

bool touches_word(std::string_view text, size_t start, size_t end) {
  return (start > 0 && is_word(previous_character(text, start))) ||
         (end < text.size() && is_word(next_character(text, end)));
}

}  // namespace

void AddedTokens::add(std::string_view content, AddedToken token) {
  if (content.empty()) return;
  tokens_.emplace(content, token);
  first_bytes_.set(static_cast<uint8_t>(content[0]));
}

/// Of the tokens that sort before a text, the last has the longest start in common with it.
AddedTokens::Match AddedTokens::longest_at_start(std::string_view text) const {
  if (!first_bytes_[static_cast<uint8_t>(text[0])]) return {};
  for (auto after = tokens_.upper_bound(text); after != tokens_.begin();) {
    const auto& [content, token] = *std::prev(after);
    if (text.starts_with(content)) return {&token, content.size()};
    text = {text.begin(), std::ranges::mismatch(text, content).in1};
    after = tokens_.upper_bound(text);
  }
  return {};
}

void AddedTokens::encode(std::string_view text, std::vector<int32_t>& ids,
                         const std::function<void(std::string_view)>& encode_between) const {
  size_t done = 0;
  for (size_t position = 0; position < text.size();) {
    const size_t start = position;
    const auto [token, length] = longest_at_start(text.substr(start));
    position += token ? length : 1;
    if (!token || (token->single_word && touches_word(text, start, position))) continue;

    // The search goes on inside white space that was stripped, so `done` can be past `start`.
    std::string_view between = text.substr(done, start > done ? start - done : 0);
    if (token->lstrip) between = strip_right(between, is_space);
    if (!between.empty()) encode_between(between);
    ids.push_back(token->id);
    if (token->rstrip) {
      done = text.size() - strip_left(text.substr(std::max(done, position)), is_space).size();
    } else {
      done = position;
    }
  }
  if (done < text.size()) encode_between(text.substr(done));
}

}  // namespace snell::text
