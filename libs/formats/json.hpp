// Reading JSON files as Python writes them, and writing JSON text. This header is not installed:
// link snell_json to use it.
#pragma once

#include <filesystem>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "snell/error.hpp"
#include "snell/formats.hpp"

namespace snell {
namespace detail {

// Python writes NaN, Infinity and -Infinity, which JSON lacks and the parser refuses. They pass
// through it as strings that start with a NUL, and become numbers afterwards.
inline std::string quote_non_finite(std::string_view text) {
  std::string quoted;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    std::string_view word;
    for (const std::string_view candidate : {"NaN", "Infinity", "-Infinity"}) {
      if (!in_string && text.substr(at).starts_with(candidate)) word = candidate;
    }
    if (!word.empty()) {
      quoted.append("\"\\u0000").append(word).append("\"");
      at += word.size() - 1;
    } else if (in_string && text[at] == '\\') {
      quoted += text.substr(at++, 2);
    } else {
      if (text[at] == '"') in_string = !in_string;
      quoted += text[at];
    }
  }
  return quoted;
}

template <class Json>
void restore_non_finite(Json& value) {
  using namespace std::string_view_literals;
  using Limits = std::numeric_limits<double>;
  if (value.is_structured()) {
    for (Json& child : value) restore_non_finite(child);
  } else if (value.is_string()) {
    const auto text = value.template get<std::string>();
    if (text == "\0NaN"sv) value = Limits::quiet_NaN();
    if (text == "\0Infinity"sv) value = Limits::infinity();
    if (text == "\0-Infinity"sv) value = -Limits::infinity();
  }
}

std::string why_invalid(const nlohmann::json::exception& error);

}  // namespace detail

/// Its objects keep the order of their members.
using OrderedJson = nlohmann::ordered_json;

/// A value that `json_text` writes as `text`, which must be JSON. Parsing that text and writing it
/// again would round a long number.
OrderedJson verbatim_json(std::string_view text);

/// JSON has no NaN and no infinities, so these spell them as Python does. A float gets only the
/// digits that it needs.
OrderedJson json_number(double number);
OrderedJson json_number(float number);

/// The arguments of Python's json.dumps. By default the text is compact.
struct JsonStyle {
  std::string item_separator = ",";
  std::string key_separator = ":";
  std::optional<std::string> indent;  ///< Without one, everything is on one line.
  bool ensure_ascii = false;
  /// Is told the size of the text as it grows, and may throw.
  void (*check_size)(size_t bytes) = [](size_t) {};
};

/// The one writer of the command's results, the servers' answers and a template's `tojson`. Bytes
/// that are not UTF-8 become U+FFFD.
std::string json_text(const OrderedJson& value, const JsonStyle& style = {});

/// Beyond these, JSON takes too much stack, time or memory once it is parsed.
struct JsonLimits {
  size_t depth = 64;
  size_t members = SIZE_MAX;  ///< Of one object. OrderedJson looks for each among all before it.
  size_t values = SIZE_MAX;
};

/// Throws an Error that starts with `subject`, if `text` is beyond the limits.
void check_json_limits(std::string_view subject, std::string_view text, const JsonLimits& limits);
/// The same for a file's text.
void check_json_limits(const std::filesystem::path& path, std::string_view text);
/// Checks the limits and parses. Throws Error.
OrderedJson parse_json(std::string_view subject, std::string_view text, const JsonLimits& limits);

/// Parses a JSON file, NaN and Infinity included. Ask for nlohmann::ordered_json to keep the order
/// of keys.
template <class Json = nlohmann::json>
Json read_json_file(const std::filesystem::path& path) {
  const std::string text = read_text_file(path);
  check_json_limits(path, text);
  try {
    return Json::parse(text);
  } catch (const nlohmann::json::exception& error) {
    Json value = Json::parse(detail::quote_non_finite(text), nullptr, /*allow_exceptions=*/false);
    if (value.is_discarded()) {
      throw Error(path.string() + ": " + detail::why_invalid(error));
    }
    detail::restore_non_finite(value);
    return value;
  }
}

}  // namespace snell
