#include "serve/http/json_text.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "serve/http/http.hpp"

namespace snell::serve {
namespace {

constexpr const char* json_blanks = " \t\r\n";

/// If a string starts at `at`, the place of its closing quote, or the text's end if it has none.
/// Otherwise `at` itself.
size_t skip_string(std::string_view text, size_t at) {
  if (at >= text.size() || text[at] != '"') return at;
  for (at++; at < text.size() && text[at] != '"'; at++) {
    if (text[at] == '\\') at++;
  }
  return std::min(at, text.size());
}

}  // namespace

OrderedJson parse_bounded(std::string_view text) try {
  return parse_json("the JSON", text, {.depth = 48, .members = 1024});
} catch (const Error& error) {
  throw HttpError(400, error.what());
}

std::optional<OrderedJson> parse_if_valid(std::string_view text) try {
  return parse_bounded(text);
} catch (const HttpError&) {
  return std::nullopt;
}

std::string_view after_blanks(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(json_blanks), text.size()));
}

std::string_view before_blanks(std::string_view text) {
  return text.substr(0, text.find_last_not_of(json_blanks) + 1);
}

size_t value_length(std::string_view text) {
  if (text.find_first_of("{[\"") != 0) return text.find_first_of(",]} \t\r\n");
  int depth = 0;
  for (size_t at = skip_string(text, 0); at < text.size(); at = skip_string(text, at + 1)) {
    const char c = text[at];
    if (c == '<') return at;
    depth += (c == '{' || c == '[') - (c == '}' || c == ']');
    if (depth <= 0) return at + 1;
  }
  return text.npos;
}

std::map<std::string, std::string_view> member_texts(std::string_view object) {
  size_t at = object.find('{') + 1;
  const auto next_value = [&] {
    at = object.find_first_not_of(",: \t\r\n", at);
    const std::string_view value = object.substr(at, value_length(object.substr(at)));
    at += value.size();
    return value;
  };
  std::map<std::string, std::string_view> members;
  for (std::string_view key; !(key = next_value()).empty();) {
    members[OrderedJson::parse(key).get<std::string>()] = next_value();
  }
  return members;
}

std::string_view member_text(std::string_view object, std::string_view name) {
  return member_texts(object)[std::string(name)];
}

std::vector<std::string_view> item_texts(std::string_view array) {
  std::vector<std::string_view> items;
  if (!array.starts_with('[')) return items;
  for (size_t at = 1; array[at = array.find_first_not_of(", \t\r\n", at)] != ']';) {
    at += items.emplace_back(array.substr(at, value_length(array.substr(at)))).size();
  }
  return items;
}

}  // namespace snell::serve
