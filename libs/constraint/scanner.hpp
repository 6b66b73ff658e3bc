// A place in the text of a regular expression or a grammar, and the syntax that the two share.
#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <optional>
#include <string_view>

#include "characters.hpp"
#include "snell/error.hpp"
#include "text/unicode.hpp"

namespace snell::constraint {

struct Repetition {
  int64_t least = 0;
  std::optional<int64_t> most;
};

class Scanner {
 public:
  static constexpr int deepest_nesting = 100;

  explicit Scanner(std::string_view source) : source_(source) {}

  size_t offset() const { return offset_; }
  void go_to(size_t offset) { offset_ = offset; }
  std::string_view rest() const { return source_.substr(offset_); }
  bool at_end() const { return offset_ == source_.size(); }
  bool sees_one_of(std::string_view characters) const {
    return !at_end() && characters.find(source_[offset_]) != std::string_view::npos;
  }

  bool take(std::string_view word) {
    if (!rest().starts_with(word)) return false;
    offset_ += word.size();
    return true;
  }
  void expect(std::string_view word) {
    if (!take(word)) fail(fmt::format("'{}' is missing", word));
  }
  std::string_view take_all_of(std::string_view characters) {
    const std::string_view run = rest().substr(0, rest().find_first_not_of(characters));
    offset_ += run.size();
    return run;
  }
  char32_t character() {
    if (at_end()) fail("it ends too soon");
    return text::next_character(source_, offset_);
  }

  /// The character that the escape after a backslash stands for.
  char32_t escaped() {
    if (take("x")) return hexadecimal(2);
    if (sees_one_of("uU")) {
      const char32_t code = hexadecimal(character() == 'u' ? 4 : 8);
      if (code < 0xD800 || code > 0xDFFF) return code;
      const char32_t low = code < 0xDC00 && take("\\u") ? hexadecimal(4) : 0;
      if (low < 0xDC00 || low > 0xDFFF) fail("half of a surrogate pair is no character");
      return 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00);
    }
    const char32_t letter = character();
    if (letter == '0' && !sees_one_of("0123456789")) return 0;
    if (const size_t at = std::u32string_view(U"btnvfr").find(letter); at != std::string::npos) {
      return '\b' + at;
    }
    if (letter < 0x80 && std::isalnum(static_cast<int>(letter))) {
      fail(fmt::format("\\{} is not supported", static_cast<char>(letter)));
    }
    return letter;
  }

  /// Takes *, +, ? or {m,n}, if one follows. The braces may hold `spaces`.
  std::optional<Repetition> repetition(std::string_view spaces = "") {
    if (take("*")) return Repetition{0, {}};
    if (take("+")) return Repetition{1, {}};
    if (take("?")) return Repetition{0, 1};
    const size_t start = offset_;
    if (!take("{")) return std::nullopt;
    const std::optional<int64_t> least = count(spaces);
    const std::optional<int64_t> most = take(",") ? count(spaces) : least;
    if (!(least || most) || !take("}")) {
      offset_ = start;
      return std::nullopt;
    }
    if (most && least > most) fail("the least count is above the greatest");
    return Repetition{least.value_or(0), most};
  }

  [[noreturn]] void fail(std::string_view cause) const {
    const std::string_view before = source_.substr(0, offset_);
    const size_t column = 1 + text::count_characters(before.substr(before.rfind('\n') + 1));
    const auto line = 1 + std::ranges::count(before, '\n');
    throw Error(fmt::format("{}, at line {}, column {}", cause, line, column));
  }

 private:
  /// The character with a code of this many hexadecimal digits.
  char32_t hexadecimal(int digits) {
    char32_t code = 0;
    for (; digits > 0; digits--) {
      if (!sees_one_of("0123456789abcdefABCDEF")) fail("a hexadecimal digit is missing");
      const char32_t digit = character();
      code = 16 * code + (digit <= '9' ? digit - '0' : (digit | 0x20) - 'a' + 10);
    }
    if (code > last_character) fail("there is no character with this code");
    return code;
  }

  std::optional<int64_t> count(std::string_view spaces) {
    take_all_of(spaces);
    const std::string digits(take_all_of("0123456789"));
    take_all_of(spaces);
    if (digits.size() > 9) fail("a count has more than 9 digits");
    return digits.empty() ? std::nullopt : std::optional<int64_t>(std::stoll(digits));
  }

  std::string_view source_;
  size_t offset_ = 0;
};

}  // namespace snell::constraint
