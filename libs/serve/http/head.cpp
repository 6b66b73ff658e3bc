#include "serve/http/head.hpp"

#include <algorithm>
#include <charconv>

#include "serve/http/http.hpp"

namespace snell::serve {
namespace {

void require(bool holds, const char* fault) {
  if (!holds) throw HttpError(400, std::string("the request is not valid HTTP: ") + fault);
}

/// Removes and returns what comes before the first `separator`, and removes that too.
std::string_view take_until(std::string_view& text, std::string_view separator) {
  const std::string_view before = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), before.size() + separator.size()));
  return before;
}

std::string_view without_blanks(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t") + 1);
}

std::string in_lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

bool is_token(std::string_view text) {
  constexpr std::string_view allowed = "abcdefghijklmnopqrstuvwxyz0123456789!#$%&'*+-.^_`|~";
  return !text.empty() && in_lower_case(text).find_first_not_of(allowed) == text.npos;
}

std::string_view take_line(std::string_view& text) {
  const std::string_view line = take_until(text, "\r\n");
  const auto is_control = [](unsigned char c) { return (c < ' ' && c != '\t') || c == 127; };
  require(std::ranges::none_of(line, is_control), "a line holds a control character");
  return line;
}

/// Undoes percent-encoding. A percent sign without two hexadecimal digits stands for itself.
std::string decoded(std::string_view text, bool plus_is_space) {
  std::string plain;
  for (size_t i = 0; i < text.size(); i++) {
    const bool is_escape = text[i] == '%' && i + 2 < text.size();
    if (const auto code = is_escape ? parse_count(text.substr(i + 1, 2), 16) : std::nullopt) {
      plain += static_cast<char>(*code);
      i += 2;
    } else {
      plain += plus_is_space && text[i] == '+' ? ' ' : text[i];
    }
  }
  return plain;
}

void parse_first_line(std::string_view line, Head& head) {
  head.method = take_until(line, " ");
  std::string_view target = take_until(line, " ");
  head.is_http_1_0 = line == "HTTP/1.0";
  require(is_token(head.method) && !target.empty() && (head.is_http_1_0 || line == "HTTP/1.1"),
          "its first line is not 'METHOD PATH HTTP/1.1'");
  head.path = decoded(take_until(target, "?"), false);
  while (!target.empty()) {
    std::string_view pair = take_until(target, "&");
    const std::string name = decoded(take_until(pair, "="), true);
    head.query.emplace(name, decoded(pair, true));
  }
}

void parse_framing(Head& head) {
  head.is_chunked = head.headers.contains("transfer-encoding");
  require(!head.is_chunked ||
              (in_lower_case(head.header("transfer-encoding")) == "chunked" && !head.is_http_1_0),
          "the only Transfer-Encoding is chunked, in HTTP/1.1");
  if (!head.headers.contains("content-length")) return;
  require(!head.is_chunked, "it has both Content-Length and Transfer-Encoding");
  const std::optional<size_t> length = parse_count(head.header("content-length"), 10);
  require(length.has_value(), "Content-Length is not one number");
  head.length = length.value_or(0);
}

}  // namespace

std::string Head::header(std::string_view name) const {
  const auto found = headers.find(in_lower_case(name));
  return found == headers.end() ? "" : found->second;
}

bool Head::lists(std::string_view name, std::string_view word) const {
  const std::string list = in_lower_case(header(name));
  for (std::string_view rest = list; !rest.empty();) {
    if (without_blanks(take_until(rest, ",")) == word) return true;
  }
  return false;
}

Head parse_head(std::string_view text) {
  Head head;
  parse_first_line(take_line(text), head);
  while (!text.empty()) {
    std::string_view line = take_line(text);
    const bool has_colon = line.find(':') != line.npos;
    const std::string_view name = take_until(line, ":");
    require(has_colon && is_token(name), "a header is not 'Name: value'");
    const auto [entry, is_new] = head.headers.try_emplace(in_lower_case(name));
    entry->second.append(is_new ? "" : ", ").append(without_blanks(line));
  }
  parse_framing(head);
  return head;
}

std::optional<size_t> parse_count(std::string_view digits, int base) {
  size_t count = 0;
  const char* last = digits.data() + digits.size();
  const auto [end, error] = std::from_chars(digits.data(), last, count, base);
  return error == std::errc() && end == last ? std::optional(count) : std::nullopt;
}

}  // namespace snell::serve
