// BERT's way to encode one word: again and again, the longest token that the rest starts with.
#pragma once

#include "tokenizer/vocabulary.hpp"

namespace snell::text {

struct WordPiece {
  /// Appends the word's ids, or `unknown` alone if the word is too long or a part has no token.
  void operator()(std::string_view word, std::vector<int32_t>& ids) const;

  const Vocabulary& vocabulary;
  std::string prefix;  // of tokens that go on with a word
  int32_t unknown;
  size_t max_characters;
};

}  // namespace snell::text
