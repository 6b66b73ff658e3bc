#include "jinja/printing.hpp"

#include <charconv>
#include <cmath>
#include <cstdio>

#include "unicode.hpp"

namespace snell::jinja {
namespace {

std::string repr_number(double number) {
  const std::string shortest = fmt::format("{}", number);
  if (shortest == "-nan") return "nan";
  const bool looks_whole = shortest.find_first_of(".en") == std::string::npos;
  return looks_whole ? shortest + ".0" : shortest;
}

std::string repr_string(std::string_view string) {
  const bool has_only_single = string.find('\'') != string.npos && string.find('"') == string.npos;
  const char quote = has_only_single ? '"' : '\'';
  std::string result(1, quote);
  for (const uint32_t character : text::to_utf32(string)) {
    if (character == uint32_t(quote) || character == '\\') {
      result += {'\\', static_cast<char>(character)};
    } else if (text::is_printable(character)) {
      text::append_character(result, character);
    } else if (character == '\n' || character == '\r' || character == '\t') {
      result += character == '\n' ? "\\n" : character == '\r' ? "\\r" : "\\t";
    } else if (character < 0x100) {
      result += fmt::format("\\x{:02x}", character);
    } else if (character < 0x10000) {
      result += fmt::format("\\u{:04x}", character);
    } else {
      result += fmt::format("\\U{:08x}", character);
    }
  }
  return result + quote;
}

std::string repr_list(const List& items, bool is_tuple) {
  std::string inside;
  for (const Value& item : items) inside += (inside.empty() ? "" : ", ") + repr(item);
  if (!is_tuple) return "[" + inside + "]";
  return "(" + inside + (items.size() == 1 ? ",)" : ")");
}

std::string repr_dict(const Dict& dict) {
  std::string inside;
  for (const auto& [key, value] : dict.entries()) {
    inside += (inside.empty() ? "" : ", ") + repr(key) + ": " + repr(value);
  }
  return "{" + inside + "}";
}

/// One field of a % format. `options` are its flags, width and precision.
std::string convert(const std::string& options, char conversion, const Value& value, bool escapes) {
  if (conversion == 's' && options.empty()) return escapes ? html(value) : str(value);
  if (conversion == 'r' && options.empty()) return escapes ? html(repr(value)) : repr(value);

  char buffer[512];
  int length = -1;
  if (std::string_view(escapes ? "di" : "dixXo").find(conversion) != std::string_view::npos) {
    const bool truncates = value.is<double>() && std::abs(value.number()) < 9e18;
    const long long number = truncates ? static_cast<int64_t>(value.number()) : value.integer();
    const std::string format = "%" + options + "ll" + conversion;
    length = std::snprintf(buffer, sizeof buffer, format.c_str(), number);
  } else if (std::string_view("feEgG").find(conversion) != std::string_view::npos) {
    const std::string format = "%" + options + conversion;
    length = std::snprintf(buffer, sizeof buffer, format.c_str(), value.number());
  }
  if (length < 0 || length >= std::ssize(buffer)) fail("the format is not supported");
  return buffer;
}

}  // namespace

std::string str(const Value& value) {
  if (value.is<std::string>()) return value.string();
  return value.is_defined() ? repr(value) : "";
}

std::string repr(const Value& value) {
  if (!value.is_defined()) return "Undefined";
  if (value.is<None>()) return "None";
  if (value.is<bool>()) return value.truth() ? "True" : "False";
  if (value.is<int64_t>()) return std::to_string(value.integer());
  if (value.is<LongInteger>()) return value.long_integer().digits;
  if (value.is<double>()) return repr_number(value.number());
  if (value.is_markup()) return "Markup(" + repr_string(value.string()) + ")";
  if (value.is<std::string>()) return repr_string(value.string());
  if (value.is<List>()) return repr_list(value.list(), value.list_kind() == ListKind::Tuple);
  if (value.is<Dict>()) return repr_dict(value.dict());
  // Python would print its address.
  if (value.is<Generator>())
    fail("a generator cannot be printed: pass it through 'list' or 'join'");
  return fmt::format("<{}>", value.type_name());
}

std::string html(const Value& value) {
  static const std::map<char, std::string_view> entities = {
      {'&', "&amp;"}, {'<', "&lt;"}, {'>', "&gt;"}, {'"', "&#34;"}, {'\'', "&#39;"}};
  if (value.is_markup()) return value.string();
  std::string result;
  for (const char byte : str(value))
    result += entities.contains(byte) ? entities.at(byte) : std::string_view(&byte, 1);
  return result;
}

Value format_percent(const Value& pattern, const Value& values) {
  std::string_view format = pattern.string();
  const List queue = values.list_kind() == ListKind::Tuple ? values.list() : List{values};
  size_t used = 0;
  std::string result;
  for (size_t start; (start = format.find('%')) != format.npos;) {
    result += format.substr(0, start);
    format.remove_prefix(start + 1);

    const Value* value = nullptr;
    if (const size_t close = format.find(')'); format.starts_with('(') && close != format.npos) {
      value = values.dict().find(format.substr(1, close - 1));
      if (!value) fail("the format needs the key '{}'", format.substr(1, close - 1));
      format.remove_prefix(close + 1);
    }
    const size_t end = format.find_first_not_of("0123456789.+- #");
    if (end > 6) fail("the format has an unfinished or too wide field");
    if (format[end] == '%') {
      result += '%';
    } else {
      if (!value && used == queue.size()) fail("the format needs more values");
      result += convert(std::string(format.substr(0, end)), format[end],
                        value ? *value : queue[used++], pattern.is_markup());
    }
    check_size(result.size());
    format.remove_prefix(end + 1);
  }
  if (used < queue.size() && !values.is<Dict>()) fail("the format has too few fields");
  return pattern.with_text(result += format);
}

Value format_braces(const Value& pattern, const Arguments& arguments) {
  std::string_view format = pattern.string();
  size_t next_position = 0;
  const auto value_for = [&](std::string_view field) -> const Value& {
    for (const auto& [name, value] : arguments.named) {
      if (name == field) return value;
    }
    size_t position = field.empty() ? next_position++ : SIZE_MAX;
    const bool is_position =
        std::from_chars(field.begin(), field.end(), position).ptr == field.end();
    if (!is_position || position >= arguments.positional.size()) {
      fail("cannot fill the field '{{{}}}'", field);
    }
    return arguments.positional[position];
  };

  std::string result;
  for (size_t start; (start = format.find_first_of("{}")) != format.npos;) {
    result += format.substr(0, start);
    format.remove_prefix(start);
    if (format.starts_with("{{") || format.starts_with("}}")) {
      result += format[0];
      format.remove_prefix(2);
      continue;
    }
    const size_t end = format.find('}');
    if (end == 0 || end == format.npos) fail("the format has an unpaired brace");
    const Value& value = value_for(format.substr(1, end - 1));
    result += pattern.is_markup() ? html(value) : str(value);
    check_size(result.size());
    format.remove_prefix(end + 1);
  }
  return pattern.with_text(result += format);
}

}  // namespace snell::jinja
