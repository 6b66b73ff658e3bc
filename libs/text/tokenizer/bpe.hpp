// Byte-pair encoding of one word.
//
// A word starts as one token per character. Of all neighbouring pairs, the one that comes first in
// the list of merges is joined, leftmost first, until none is left.
#pragma once

#include <span>

#include "tokenizer/vocabulary.hpp"

namespace snell::text {

class Bpe {
 public:
  struct Options {
    bool ignore_merges = false;  // a word that is itself a token is taken whole
    std::optional<std::string> unknown_token;
    bool fuse_unknown = false;
  };

  /// `merges` has the left and the right token of each merge in turn.
  Bpe(Vocabulary vocabulary, std::span<const std::string> merges, Options options);

  /// Appends the word's ids, in O(n log n).
  void encode(std::string_view word, std::vector<int32_t>& ids) const;

  const Vocabulary& vocabulary() const { return vocabulary_; }

 private:
  struct Merge {
    int32_t left, right, rank, result;
  };

  int32_t required_id(std::string_view token, std::string_view role) const;
  const Merge* find_merge(int32_t left, int32_t right) const;
  std::vector<int32_t> characters_of(std::string_view word) const;
  void merge(std::vector<int32_t>& tokens) const;

  Vocabulary vocabulary_;
  Options options_;
  std::vector<Merge> merges_;          // ordered by left, then right
  std::vector<uint32_t> first_merge_;  // for each left id, where its merges start
};

}  // namespace snell::text
