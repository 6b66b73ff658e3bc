#include "serve/openai/json_text.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace snell::serve {

size_t skip_string(std::string_view text, size_t at) {
  if (at >= text.size() || text[at] != '"') return at;
  for (at++; at < text.size() && text[at] != '"'; at++) {
    if (text[at] == '\\') at++;
  }
  return std::min(at, text.size());
}

size_t value_length(std::string_view text) {
  if (text.find_first_of("{[\"") != 0)
    return std::min(text.find_first_of(",]} \t\r\n"), text.size());
  int depth = 0;
  for (size_t at = skip_string(text, 0); at < text.size(); at = skip_string(text, at + 1)) {
    const char c = text[at];
    depth += (c == '{' || c == '[') - (c == '}' || c == ']');
    if (depth <= 0) return at + 1;
  }
  return text.size();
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
    members[nlohmann::json::parse(key).get<std::string>()] = next_value();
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
