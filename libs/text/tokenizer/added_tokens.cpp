#include "tokenizer/added_tokens.hpp"

#include "unicode.hpp"

namespace snell::text {
namespace {

bool touches_word(std::string_view text, size_t start, size_t end) {
  return (start > 0 && is_word(previous_character(text, start))) ||
         (end < text.size() && is_word(next_character(text, end)));
}

}  // namespace

void AddedTokens::add(std::string_view content, AddedToken token) {
  size_t node = 0;
  for (char byte : content) {
    node = trie_[node].children.try_emplace(byte, trie_.size()).first->second;
    if (node == trie_.size()) trie_.emplace_back();
  }
  if (!trie_[node].token) trie_[node].token = token;
}

AddedTokens::Match AddedTokens::longest_at_start(std::string_view text) const {
  Match match;
  const Node* node = &trie_[0];
  for (size_t i = 0; i < text.size(); ++i) {
    const auto child = node->children.find(text[i]);
    if (child == node->children.end()) break;
    node = &trie_[child->second];
    if (node->token) match = {&*node->token, i + 1};
  }
  return match;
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
