// SentencePiece's unigram model: a word is cut into the tokens whose scores have the greatest sum.
#pragma once

#include "tokenizer/vocabulary.hpp"

namespace snell::text {

class Unigram {
 public:
  /// `scores` has one for each id. With `byte_fallback`, characters that have no token are spelled
  /// in bytes. Keeps a reference to `vocabulary`.
  Unigram(const Vocabulary& vocabulary, const std::vector<double>& scores,
          std::optional<int32_t> unknown, bool byte_fallback);

  /// Appends the word's ids. A run of characters that have no token gives one `unknown`.
  void operator()(std::string_view word, std::vector<int32_t>& ids) const;

 private:
  struct Entry {
    std::string_view token;
    int32_t id;
    double score;
  };
  /// The last token of the best way to cut the word up to some byte.
  struct Cut {
    double score = 0;   // of all the tokens
    size_t length = 0;  // 0 until a way is found
    int32_t id = 0;
  };

  std::vector<Cut> best_cuts(std::string_view word) const;
  int32_t unknown_id() const;
  void append_unknown(std::string_view text, std::vector<int32_t>& ids) const;

  const Vocabulary& vocabulary_;
  std::vector<Entry> entries_;  // sorted by token
  std::optional<int32_t> unknown_;
  double unknown_score_;
  bool byte_fallback_;
};

}  // namespace snell::text
