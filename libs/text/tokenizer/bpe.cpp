#include "tokenizer/bpe.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <queue>
#include <snell/error.hpp>
#include <tuple>
#include <utility>

#include "tokenizer/stages.hpp"
#include "unicode.hpp"

namespace snell::text {

void split_merge(std::string_view line, std::vector<std::string>& pairs) {
  const size_t space = line.find(' ');
  if (space == line.npos || space != line.rfind(' ')) {
    throw Error(fmt::format("the merge '{}' is not a pair of tokens", line));
  }
  pairs.emplace_back(line.substr(0, space));
  pairs.emplace_back(line.substr(space + 1));
}

std::vector<Merge> merges_in_order(const Vocabulary& vocabulary,
                                   std::span<const std::string> pairs) {
  std::vector<Merge> merges;
  merges.reserve(pairs.size() / 2);
  for (size_t i = 0; i + 1 < pairs.size(); i += 2) {
    merges.push_back(
        {.left = vocabulary.required_id(pairs[i], "merged token"),
         .right = vocabulary.required_id(pairs[i + 1], "merged token"),
         .rank = static_cast<int32_t>(i / 2),
         .result = vocabulary.required_id(pairs[i] + pairs[i + 1], "result of a merge")});
  }
  return merges;
}

std::vector<Merge> merges_by_score(const Vocabulary& vocabulary, std::span<const double> scores) {
  // Equal scores share a rank, so that the leftmost of them goes first.
  std::vector<double> best_first(scores.begin(), scores.end());
  std::ranges::sort(best_first, std::greater());

  std::vector<Merge> merges;
  for (int32_t id = 0; id < std::ssize(scores); ++id) {
    const std::string_view token = *vocabulary.token_of(id);
    const auto place = std::ranges::lower_bound(best_first, scores[id], std::greater());
    const auto rank = static_cast<int32_t>(place - best_first.begin());
    for (size_t cut = 1; cut < token.size(); ++cut) {
      const auto left = vocabulary.id_of(token.substr(0, cut));
      const auto right = left ? vocabulary.id_of(token.substr(cut)) : std::nullopt;
      if (left && right) merges.push_back({*left, *right, rank, id});
    }
    require_at_most(merges.size(), limits::tokens, "merges");
  }
  return merges;
}

Bpe::Bpe(const Vocabulary& vocabulary, std::vector<Merge> merges, Options options)
    : vocabulary_(vocabulary), options_(std::move(options)), merges_(std::move(merges)) {
  // Where a pair is listed twice the later entry counts, so it has to be found first.
  std::ranges::sort(merges_, {}, [](const Merge& merge) {
    return std::tuple(merge.left, merge.right, -merge.rank);
  });
  first_merge_.resize(vocabulary_.id_limit() + 1);
  for (const Merge& merge : merges_) ++first_merge_[merge.left + 1];
  std::partial_sum(first_merge_.begin(), first_merge_.end(), first_merge_.begin());
}

void Bpe::operator()(std::string_view word, std::vector<int32_t>& ids) const {
  require_at_most(word.size(), limits::word_bytes, "bytes in a word");
  if (options_.ignore_merges) {
    if (const auto id = vocabulary_.id_of(word)) return ids.push_back(*id);
  }
  std::vector<int32_t> tokens = characters_of(word);
  merge(tokens);
  ids.insert(ids.end(), tokens.begin(), tokens.end());
}

const Merge* Bpe::find_merge(int32_t left, int32_t right) const {
  const Merge* begin = merges_.data() + first_merge_[left];
  const Merge* end = merges_.data() + first_merge_[left + 1];
  const Merge* found = std::ranges::lower_bound(begin, end, right, {}, &Merge::right);
  return found != end && found->right == right ? found : nullptr;
}

/// Appends nothing unless every byte has a token.
bool Bpe::append_bytes(std::string_view character, std::vector<int32_t>& tokens) const {
  const size_t size = tokens.size();
  for (const char byte : character) {
    const auto id = vocabulary_.id_of(byte_token(byte));
    if (!id) {
      tokens.resize(size);
      return false;
    }
    tokens.push_back(*id);
  }
  return true;
}

/// As in the reference, a character that the vocabulary lacks is dropped if there is no unknown
/// token, and that token waits for the next whole character.
std::vector<int32_t> Bpe::characters_of(std::string_view word) const {
  std::vector<int32_t> tokens;
  tokens.reserve(word.size());
  bool after_unknown = false;
  const auto end_unknown = [&] {
    if (std::exchange(after_unknown, false) && options_.unknown_token) {
      tokens.push_back(vocabulary_.required_id(*options_.unknown_token, "unk_token"));
    }
  };
  for (size_t end = 0; end < word.size();) {
    const size_t start = end;
    next_character(word, end);
    const std::string_view character = word.substr(start, end - start);
    if (const auto id = vocabulary_.id_of(character)) {
      end_unknown();
      tokens.push_back(*id);
    } else if (!options_.byte_fallback || !append_bytes(character, tokens)) {
      if (!options_.fuse_unknown) end_unknown();
      after_unknown = true;
    }
  }
  end_unknown();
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
