#include "jinja/lexer.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <optional>
#include <snell/error.hpp>

#include "unicode.hpp"

namespace snell::jinja {
namespace {

using std::string_view;
constexpr size_t npos = string_view::npos;

bool is_digit(char32_t character) { return character >= '0' && character <= '9'; }

string_view skip_space(string_view text) { return text::strip_left(text, text::is_space); }

/// Every kind of line break becomes \n, and the last one goes.
std::string normalize_lines(string_view source) {
  std::string result;
  for (size_t i = 0; i < source.size(); ++i) {
    if (!source.substr(i).starts_with("\r\n")) result += source[i] == '\r' ? '\n' : source[i];
  }
  if (result.ends_with('\n')) result.pop_back();
  return result;
}

/// If `source` starts with the tag {% name %}, what is left of it after the name.
std::optional<string_view> after_bare_tag(string_view source, string_view name) {
  if (!source.starts_with("{%")) return std::nullopt;
  source.remove_prefix(source.starts_with("{%-") || source.starts_with("{%+") ? 3 : 2);
  source = skip_space(source);
  if (!source.starts_with(name)) return std::nullopt;
  source = skip_space(source.substr(name.size()));
  const bool ends =
      source.starts_with("%}") || source.starts_with("-%}") || source.starts_with("+%}");
  return ends ? std::optional(source) : std::nullopt;
}

class Lexer {
 public:
  explicit Lexer(string_view source) : source_(source), rest_(source) {}

  std::vector<Token> run() {
    while (true) {
      read_text(next_tag());
      if (rest_.empty()) break;
      if (rest_.starts_with("{#")) {
        skip_comment();
      } else if (const auto close = after_bare_tag(rest_, "raw")) {
        read_raw(*close);
      } else {
        read_tag();
      }
    }
    add(Token::End, "");
    return std::move(tokens_);
  }

 private:
  void add(Token::Kind kind, string_view text) {
    tokens_.push_back({kind, std::string(text), line_});
  }

  string_view take(size_t count) {
    const string_view taken = rest_.substr(0, count);
    line_ += std::ranges::count(taken, '\n');
    rest_.remove_prefix(taken.size());
    return taken;
  }

  string_view take_up_to(string_view remainder) { return take(rest_.size() - remainder.size()); }

  bool accept(string_view expected) {
    if (!rest_.starts_with(expected)) return false;
    take(expected.size());
    return true;
  }

  size_t next_tag() const {
    for (size_t at = 0; (at = rest_.find('{', at)) != npos && at + 1 < rest_.size(); ++at) {
      if (string_view("{%#").find(rest_[at + 1]) != npos) return at;
    }
    return rest_.size();
  }

  /// Reads `length` bytes of text, less the white space that the tag after them removes.
  void read_text(size_t length) {
    const bool starts_line = rest_.data() == source_.data() || rest_.data()[-1] == '\n';
    string_view text = take(length);
    const char sign = rest_.size() > 2 ? rest_[2] : ' ';
    if (sign == '-') {
      text = text::strip_right(text, text::is_space);
    } else if (sign != '+' && !rest_.empty() && !rest_.starts_with("{{")) {
      const size_t last_line = text.rfind('\n') + 1;  // 0 if there is only one
      const bool is_indent = skip_space(text.substr(last_line)).empty();
      if (is_indent && (last_line > 0 || starts_line)) text = text.substr(0, last_line);
    }
    if (!text.empty()) add(Token::Text, text);
  }

  void skip_opening() {
    take(2);
    if (!accept("-")) accept("+");
  }

  /// Passes the end of a tag, if it is next, and the white space that it removes.
  bool accept_close(const std::string& close) {
    if (accept("-" + close)) {
      take_up_to(skip_space(rest_));
      return true;
    }
    if (close == "}}") return accept(close);
    return accept("+" + close) || accept(close + "\n") || accept(close);
  }

  void skip_comment() {
    skip_opening();
    const size_t end = rest_.find("#}");
    if (end == npos) fail_at(line_, "the comment is never closed");
    take(end > 0 ? end - 1 : 0);
    if (accept_close("#}")) return;
    take(1);
    accept_close("#}");
  }

  void read_raw(string_view close) {
    take_up_to(close);
    if (!accept("%}")) accept_close("%}");  // this tag alone keeps the newline after it
    for (size_t at = 0; (at = rest_.find("{%", at)) != npos; ++at) {
      if (const auto end = after_bare_tag(rest_.substr(at), "endraw")) {
        read_text(at);
        take_up_to(*end);
        accept_close("%}");
        return;
      }
    }
    fail_at(line_, "'raw' is never closed by 'endraw'");
  }

  void read_tag() {
    const int first_line = line_;
    const std::string close = rest_.starts_with("{{") ? "}}" : "%}";
    add(Token::Symbol, rest_.substr(0, 2));
    skip_opening();
    open_braces_ = 0;
    while (true) {
      take_up_to(skip_space(rest_));
      if (rest_.empty()) fail_at(first_line, fmt::format("the tag is never closed by '{}'", close));
      const int line = line_;
      if (open_braces_ <= 0 && accept_close(close)) {
        return tokens_.push_back({Token::Symbol, close, line});
      }
      read_token();
    }
  }

  void read_token() {
    if (rest_[0] == '"' || rest_[0] == '\'') return read_string();
    if (is_digit(rest_[0])) return read_number();
    const string_view name = take_up_to(text::strip_left(rest_, text::is_word));
    if (!name.empty()) return add(Token::Name, name);

    for (string_view symbol : {"//", "**", "==", "!=", "<=", ">="}) {
      if (accept(symbol)) return add(Token::Symbol, symbol);
    }
    if (string_view("+-*/%~<>=()[]{}.,:|").find(rest_[0]) == npos) {
      size_t length = 0;
      text::next_character(rest_, length);
      fail_at(line_, fmt::format("unexpected character '{}'", rest_.substr(0, length)));
    }
    open_braces_ += (rest_[0] == '{') - (rest_[0] == '}');
    add(Token::Symbol, take(1));
  }

  void read_number() {
    std::string number;
    const auto accept_part = [&](string_view lead) {
      if (!rest_.starts_with(lead) || rest_.size() == lead.size()) return false;
      if (!is_digit(rest_[lead.size()])) return false;
      number += take(rest_.find_first_not_of("0123456789_", lead.size()));
      return true;
    };
    const bool is_index = rest_.data()[-1] == '.';  // as in rows.0.1
    accept_part("");
    const size_t whole = number.size();
    if (!is_index) {
      accept_part(".");
      std::ranges::any_of(std::array{"e", "e+", "e-", "E", "E+", "E-"}, accept_part);
    }
    const Token::Kind kind = number.size() == whole ? Token::Integer : Token::Float;
    std::erase(number, '_');
    add(kind, number);
  }

  void read_string() {
    const int first_line = line_;
    const string_view quote = take(1);
    std::string value;
    while (!accept(quote)) {
      if (rest_.empty()) fail_at(first_line, "the string is never closed");
      if (accept("\\")) {
        read_escape(value);
      } else {
        value += take(1);
      }
    }
    tokens_.push_back({Token::String, std::move(value), first_line});
  }

  void read_escape(std::string& value) {
    constexpr string_view letters = "\\'\"abfnrtv";
    constexpr string_view meanings = "\\'\"\a\b\f\n\r\t\v";
    if (rest_.empty() || accept("\n")) return;
    if (letters.find(rest_[0]) != npos) {
      value += meanings[letters.find(take(1))];
    } else if (const size_t form = string_view("xuU").find(rest_[0]); form != npos) {
      take(1);
      text::append_character(value, read_code(2 << form, 16));
    } else if (const size_t digits = rest_.find_first_not_of("01234567"); digits > 0) {
      text::append_character(value, read_code(std::min<size_t>(digits, 3), 8));
    } else {
      value += '\\';
    }
  }

  char32_t read_code(size_t length, int base) {
    const string_view digits = take(length);
    uint32_t code = 0;
    const char* end = std::from_chars(digits.begin(), digits.end(), code, base).ptr;
    const bool is_character = code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF);
    if (end != digits.end() || !is_character) fail_at(line_, "a string has an invalid escape");
    return code;
  }

  const string_view source_;
  string_view rest_;
  int line_ = 1;
  int open_braces_ = 0;  // inside a dict, "}}" does not end the tag
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(string_view source) {
  if (source.size() > (1 << 20)) throw Error("the source is larger than 1 MiB");
  text::require_utf8(source, "the source");
  return Lexer(normalize_lines(source)).run();
}

void fail_at(int line, string_view message) {
  throw Error(fmt::format("line {}: {}", line, message));
}

}  // namespace snell::jinja
