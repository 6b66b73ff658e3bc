// A template's source as tokens.
//
// White space is settled here, with the settings that transformers uses: `trim_blocks` drops the
// newline after a {% tag %} or a comment, and `lstrip_blocks` the indent before one.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace snell::jinja {

struct Token {
  enum Kind { Text, Name, String, Integer, Float, Symbol, End };

  Kind kind;
  std::string text;  // a string has its escapes resolved; "{{", "}}", "{%" and "%}" are symbols
  int line;
};

/// The last token is End.
std::vector<Token> tokenize(std::string_view source);

[[noreturn]] void fail_at(int line, std::string_view message);

}  // namespace snell::jinja
