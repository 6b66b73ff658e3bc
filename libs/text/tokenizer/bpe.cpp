#include "tokenizer/bpe.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <queue>
#include <snell/error.hpp>
#include <tuple>

#include "unicode.hpp"

namespace snell::text {

Bpe::Bpe(Vocabulary vocabulary, std::span<const std::string> merges, Options options)
    : vocabulary_(std::move(vocabulary)), options_(std::move(options)) {
  merges_.reserve(merges.size() / 2);
  for (size_t i = 0; i + 1 < merges.size(); i += 2) {
    merges_.push_back({.left = required_id(merges[i], "merged token"),
                       .right = required_id(merges[i + 1], "merged token"),
                       .rank = static_cast<int32_t>(i / 2),
                       .result = required_id(merges[i] + merges[i + 1], "result of a merge")});
  }
  // Where a pair is listed twice the later entry counts, so it has to be found first.
  std::ranges::sort(merges_, {}, [](const Merge& merge) {
    return std::tuple(merge.left, merge.right, -merge.rank);
  });
  first_merge_.resize(vocabulary_.id_limit() + 1);
  for (const Merge& merge : merges_) ++first_merge_[merge.left + 1];
  std::partial_sum(first_merge_.begin(), first_merge_.end(), first_merge_.begin());
}

void Bpe::encode(std::string_view word, std::vector<int32_t>& ids) const {
  if (options_.ignore_merges) {
    if (const auto id = vocabulary_.id_of(word)) return ids.push_back(*id);
  }
  std::vector<int32_t> tokens = characters_of(word);
  merge(tokens);
  ids.insert(ids.end(), tokens.begin(), tokens.end());
}

int32_t Bpe::required_id(std::string_view token, std::string_view role) const {
  if (const auto id = vocabulary_.id_of(token)) return *id;
  throw Error(fmt::format("the {} '{}' is not in the vocabulary", role, token));
}

const Bpe::Merge* Bpe::find_merge(int32_t left, int32_t right) const {
  const Merge* begin = merges_.data() + first_merge_[left];
  const Merge* end = merges_.data() + first_merge_[left + 1];
  const Merge* found = std::ranges::lower_bound(begin, end, right, {}, &Merge::right);
  return found != end && found->right == right ? found : nullptr;
}

/// Without an unknown token, a character that the vocabulary lacks is dropped, as in the reference.
std::vector<int32_t> Bpe::characters_of(std::string_view word) const {
  std::vector<int32_t> tokens;
  tokens.reserve(word.size());
  bool after_unknown = false;
  for (size_t end = 0; end < word.size();) {
    const size_t start = end;
    next_character(word, end);
    const auto id = vocabulary_.id_of(word.substr(start, end - start));
    if (id) {
      tokens.push_back(*id);
    } else if (options_.unknown_token && !(after_unknown && options_.fuse_unknown)) {
      tokens.push_back(required_id(*options_.unknown_token, "unk_token"));
    }
    after_unknown = !id;
  }
  return tokens;
}

void Bpe::merge(std::vector<int32_t>& tokens) const {
  const int count = static_cast<int>(tokens.size());
  if (count < 2) return;

  // Tokens stay in place, linked to their living neighbours. A candidate that an earlier merge has
  // spoiled stays in the queue, and is recognised when its turn comes.
  constexpr int32_t gone = -1;
  struct Links {
    int previous, next;
  };
  struct Candidate {
    int32_t rank, position, result;
    auto operator<=>(const Candidate&) const = default;
  };
  std::vector<Links> links(count);
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> queue;

  const auto merge_at = [&](int position) -> const Merge* {
    if (position < 0 || tokens[position] == gone || links[position].next == count) return nullptr;
    return find_merge(tokens[position], tokens[links[position].next]);
  };
  const auto consider = [&](int position) {
    if (const Merge* merge = merge_at(position)) queue.push({merge->rank, position, merge->result});
  };

  for (int position = 0; position < count; ++position) {
    links[position] = {position - 1, position + 1};
    consider(position);
  }
  while (!queue.empty()) {
    const auto [rank, position, result] = queue.top();
    queue.pop();
    const Merge* merge = merge_at(position);
    if (!merge || merge->result != result) continue;

    Links& link = links[position];
    tokens[position] = result;
    tokens[link.next] = gone;
    link.next = links[link.next].next;
    if (link.next < count) links[link.next].previous = position;
    consider(link.previous);
    consider(position);
  }
  std::erase(tokens, gone);
}

}  // namespace snell::text
