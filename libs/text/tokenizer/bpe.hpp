// Byte-pair encoding of one word.
//
// A word starts as one token per character. Of all neighbouring pairs, the one whose merge has the
// lowest rank is joined, leftmost first, until none is left.
#pragma once

#include <span>

#include "tokenizer/vocabulary.hpp"

namespace snell::text {

struct Merge {
  int32_t left, right, rank, result;
};

/// Appends the two tokens of a merge that is written as "left right".
void split_merge(std::string_view line, std::vector<std::string>& pairs);

/// `pairs` has the left and the right token of each merge in turn.
std::vector<Merge> merges_in_order(const Vocabulary& vocabulary,
                                   std::span<const std::string> pairs);

/// SentencePiece lists no merges: any two tokens that spell a third are joined, by its score.
std::vector<Merge> merges_by_score(const Vocabulary& vocabulary, std::span<const double> scores);

class Bpe {
 public:
  struct Options {
    bool ignore_merges = false;  // a word that is itself a token is taken whole
    bool byte_fallback = false;  // a character that has no token is spelled in bytes
    std::optional<std::string> unknown_token;
    bool fuse_unknown = false;
  };

  /// Keeps a reference to `vocabulary`.
  Bpe(const Vocabulary& vocabulary, std::vector<Merge> merges, Options options);

  /// Appends the word's ids, in O(n log n).
  void operator()(std::string_view word, std::vector<int32_t>& ids) const;

 private:
  const Merge* find_merge(int32_t left, int32_t right) const;
  bool append_bytes(std::string_view character, std::vector<int32_t>& tokens) const;
  std::vector<int32_t> characters_of(std::string_view word) const;
  void merge(std::vector<int32_t>& tokens) const;

  const Vocabulary& vocabulary_;
  Options options_;
  std::vector<Merge> merges_;          // ordered by left, then right
  std::vector<uint32_t> first_merge_;  // for each left id, where its merges start
};

}  // namespace snell::text
