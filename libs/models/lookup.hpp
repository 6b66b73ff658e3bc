// Guesses how a text goes on: as it did the last time that it ended in the same tokens.
//
// Each new token shows whether the guess for it was right, whether or not the model was asked to
// check it. So the chances are learnt at no cost, for each length of the matching end.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "odds.hpp"

namespace snell::models {

struct Guess {
  std::vector<int32_t> tokens;
  std::vector<double> chances;  ///< That each is right, along with all before it.
};

class Lookup {
 public:
  explicit Lookup(size_t prompt_tokens) : prompt_tokens_(prompt_tokens) {}

  /// Up to `most` tokens to follow `text`, which must continue that of the call before.
  Guess guess(std::span<const int32_t> text, size_t most);

 private:
  /// Takes in the last token of `text`.
  void read(std::span<const int32_t> text);
  Odds& odds_after(size_t matching);

  size_t prompt_tokens_;
  /// By a pair of tokens: the length of the longest start of the text that ends in it.
  std::unordered_map<uint64_t, int32_t> last_;
  /// By the length of a start, less one: that of the start before it with the same last pair, or 0.
  std::vector<int32_t> earlier_;
  size_t source_ = 0;  ///< The place of the token that is guessed to come next.
  size_t matching_ =
      0;  ///< How many tokens before that place equal the text's last. 0 for no guess.
  /// After a match of 2 or 3 tokens, 4 to 7, 8 to 15, and more.
  std::array<Odds, 4> odds_ = {Odds(0.25), Odds(0.45), Odds(0.7), Odds(0.85)};
};

}  // namespace snell::models
