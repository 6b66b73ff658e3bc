#include "json.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cmath>

namespace snell {
namespace {

/// nlohmann-json writes every string and number. This adds what it lacks: the choice of separators,
/// and verbatim text.
class JsonWriter {
 public:
  explicit JsonWriter(const JsonStyle& style) : style_(style) {}

  void write(const OrderedJson& value) {
    if (value.is_binary()) {
      text.append(value.get_binary().begin(), value.get_binary().end());
    } else if (value.is_primitive() || value.empty() || is_plain_list(value)) {
      text += value.dump(-1, ' ', style_.ensure_ascii, OrderedJson::error_handler_t::replace);
    } else {
      write_parts(value);
    }
    style_.check_size(text.size());
  }

  std::string text;

 private:
  /// One call for a whole tensor is several times faster than one for each element.
  bool is_plain_list(const OrderedJson& value) const {
    return value.is_array() && !style_.indent && style_.item_separator == "," &&
           std::all_of(value.begin(), value.end(), std::mem_fn(&OrderedJson::is_number));
  }

  void write_parts(const OrderedJson& value) {
    text += value.is_object() ? '{' : '[';
    ++depth_;
    for (auto part = value.begin(); part != value.end(); ++part) {
      if (part != value.begin()) text += style_.item_separator;
      break_line();
      if (value.is_object()) {
        write(part.key());
        text += style_.key_separator;
      }
      write(*part);
    }
    --depth_;
    break_line();
    text += value.is_object() ? '}' : ']';
  }

  void break_line() {
    if (!style_.indent) return;
    style_.check_size(text.size() + depth_ * style_.indent->size());
    text += '\n';
    for (size_t level = 0; level < depth_; ++level) text += *style_.indent;
  }

  const JsonStyle& style_;
  size_t depth_ = 0;
};

}  // namespace

// JSON text has no binary values, so that kind is free to mark text that is written already.
OrderedJson verbatim_json(std::string_view text) {
  return OrderedJson::binary(std::vector<uint8_t>(text.begin(), text.end()));
}

OrderedJson json_number(double number) {
  if (std::isfinite(number)) return number;
  return verbatim_json(std::isnan(number) ? "NaN" : number < 0 ? "-Infinity" : "Infinity");
}

OrderedJson json_number(float number) {
  char digits[32];
  double shortest = number;
  std::from_chars(digits, std::to_chars(digits, std::end(digits), number).ptr, shortest);
  return json_number(shortest);
}

std::string json_text(const OrderedJson& value, const JsonStyle& style) {
  JsonWriter writer(style);
  writer.write(value);
  return std::move(writer.text);
}

std::string detail::why_invalid(const nlohmann::json::exception& error) {
  const std::string_view message = error.what();  // "[json.exception.NAME] CAUSE"
  return fmt::format("not valid JSON:{:.300}", message.substr(message.find(']') + 1));
}

void check_json_limits(std::string_view subject, std::string_view text, const JsonLimits& limits) {
  const auto check = [&](size_t count, size_t limit, std::string_view fault) {
    if (count > limit)
      throw Error(fmt::format("{} {} than the limit of {}", subject, fault, limit));
  };
  std::vector<size_t> members;  // Of each array or object that is open.
  size_t values = 0;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '"') in_string = !in_string;
    if (in_string && c == '\\') ++at;
    if (in_string) continue;
    const bool opens = c == '[' || c == '{';
    if (opens) members.push_back(0);
    check(members.size(), limits.depth, "is nested deeper");
    if (opens || c == ',') check(++values, limits.values, "has more values");
    if (members.empty()) continue;
    if (c == ':') check(++members.back(), limits.members, "has an object with more members");
    if (c == ']' || c == '}') members.pop_back();
  }
}

void check_json_limits(const std::filesystem::path& path, std::string_view text) {
  // The largest tokenizer.json files have about two million values.
  check_json_limits(path.string() + ": its JSON", text, {.values = 1 << 23});
}

OrderedJson parse_json(std::string_view subject, std::string_view text, const JsonLimits& limits) {
  check_json_limits(subject, text, limits);
  try {
    return OrderedJson::parse(text);
  } catch (const OrderedJson::exception& error) {
    throw Error(detail::why_invalid(error));
  }
}

}  // namespace snell
