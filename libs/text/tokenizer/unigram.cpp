#include "tokenizer/unigram.hpp"

#include <span>

#include "tokenizer/stages.hpp"
#include "unicode.hpp"

namespace snell::text {

Unigram::Unigram(const Vocabulary& vocabulary, const std::vector<double>& scores,
                 std::optional<int32_t> unknown, bool byte_fallback)
    : vocabulary_(vocabulary),
      unknown_(unknown),
      unknown_score_(std::ranges::min(scores) - 10),  // SentencePiece's penalty
      byte_fallback_(byte_fallback) {
  for (int32_t id = 0; id < std::ssize(scores); ++id) {
    const std::string& token = *vocabulary.token_of(id);
    // Of a token that is listed twice, the last entry counts.
    if (vocabulary.id_of(token) == id) entries_.push_back({token, id, scores[id]});
  }
  std::ranges::sort(entries_, {}, &Entry::token);
}

/// Viterbi's algorithm. Of two ways with the same score, the one with the longer last token wins.
std::vector<Unigram::Cut> Unigram::best_cuts(std::string_view word) const {
  std::vector<Cut> best(word.size() + 1);
  for (size_t start = 0, next = 0; start < word.size(); start = next) {
    next_character(word, next);
    const auto improves = [&](size_t length, double score) {
      const Cut& known = best[start + length];
      return known.length == 0 || best[start].score + score > known.score;
    };
    bool has_character = false;
    std::span<const Entry> alike = entries_;  // those that start with the next `length` bytes
    for (size_t length = 1; start + length <= word.size(); ++length) {
      const auto byte_of = [&](const Entry& entry) {
        return entry.token.size() < length ? -1 : static_cast<uint8_t>(entry.token[length - 1]);
      };
      const int byte = static_cast<uint8_t>(word[start + length - 1]);
      alike = std::ranges::equal_range(alike, byte, {}, byte_of);
      if (alike.empty()) break;
      const auto& [token, id, score] = alike.front();
      if (token.size() != length) continue;
      has_character |= start + length == next;
      if (improves(length, score)) best[start + length] = {best[start].score + score, length, id};
    }
    if (!has_character && improves(next - start, unknown_score_))
      best[next] = {best[start].score + unknown_score_, next - start, unknown_id()};
  }
  return best;
}

int32_t Unigram::unknown_id() const {
  if (!unknown_) throw Error("a character has no token, and the model has no 'unk_id'");
  return *unknown_;
}

void Unigram::append_unknown(std::string_view text, std::vector<int32_t>& ids) const {
  if (const auto id = vocabulary_.id_of(text)) return ids.push_back(*id);
  if (!byte_fallback_) return ids.push_back(unknown_id());
  const size_t first = ids.size();
  for (const char byte : text) {
    const auto id = vocabulary_.id_of(byte_token(byte));
    if (!id) {
      ids.resize(first);
      return ids.push_back(unknown_id());
    }
    ids.push_back(*id);
  }
}

void Unigram::operator()(std::string_view word, std::vector<int32_t>& ids) const {
  const std::vector<Cut> best = best_cuts(word);
  std::vector<Cut> chosen;  // from the word's end to its start
  for (size_t end = word.size(); end > 0; end -= best[end].length) {
    if (best[end].id == unknown_ && !chosen.empty() && chosen.back().id == unknown_) {
      chosen.back().length += best[end].length;
    } else {
      chosen.push_back(best[end]);
    }
  }
  for (auto cut = chosen.rbegin(); cut != chosen.rend(); ++cut) {
    if (cut->id == unknown_) {
      append_unknown(word.substr(0, cut->length), ids);
    } else {
      ids.push_back(cut->id);
    }
    word.remove_prefix(cut->length);
  }
}

}  // namespace snell::text
