// Characters, and automata over them, as the bytes that spell them.
#pragma once

#include <map>

#include "dfa.hpp"
#include "grammar.hpp"

namespace snell::constraint {

enum class Spelling : uint8_t {
  Utf8,
  JsonString,  ///< UTF-8 and escapes, without the quotes.
};

class Speller {
 public:
  Speller(Grammar& grammar, Spelling spelling) : grammar_(grammar), spelling_(spelling) {}

  const Node* character(const CharSet& set);
  /// The texts of `dfa` that have at most `longest` characters.
  const Node* automaton(const Dfa& dfa, int64_t longest = unbounded);

 private:
  /// How a digit of a character's code is written.
  enum class Digit : uint8_t { Hexadecimal, Ascii, Continuation, Lead2, Lead3, Lead4 };

  /// The codes as one digit of kind `first`, and `more` digits after it.
  const Node* digits(const CharSet& codes, Digit first, int more);
  const Node* utf8(const CharSet& set);
  const Node* escapes(const CharSet& set);
  const Node* surrogate_pairs(const CharSet& set);

  Grammar& grammar_;
  Spelling spelling_;
  std::map<CharSet, const Node*> characters_;
  std::map<CharSet, const Node*> pairs_;
  std::map<std::tuple<CharSet, Digit, int>, const Node*> digits_;
};

}  // namespace snell::constraint
