#include "jinja/json.hpp"

#include <nlohmann/json.hpp>

#include "jinja/operators.hpp"
#include "jinja/printing.hpp"
#include "unicode.hpp"

namespace snell::jinja {
namespace {

/// Takes the parser's events. A JSON document in between would lose the order of keys.
class Builder {
 public:
  Value result() const { return open_.at(0).at(0); }

  bool null() { return add(None{}); }
  bool boolean(bool flag) { return add(flag); }
  bool number_integer(int64_t number) { return add(number); }
  bool number_unsigned(uint64_t number) {
    return number > INT64_MAX ? add(LongInteger{std::to_string(number)}) : add(number);
  }
  bool number_float(double number, const std::string& text) {
    const bool is_whole = text.find_first_not_of("-0123456789") == text.npos;
    return is_whole ? add(LongInteger{text}) : add(number);
  }
  bool string(std::string& text) { return add(std::move(text)); }
  bool key(std::string& text) { return string(text); }
  bool binary(nlohmann::json::binary_t&) { return false; }

  bool start_array(size_t) { return open(); }
  bool start_object(size_t) { return open(); }
  bool end_array() { return add(close()); }
  bool end_object() {
    const List parts = close();
    Dict dict;
    for (size_t i = 0; i < parts.size(); i += 2) dict.set(parts[i], parts[i + 1]);
    return add(std::move(dict));
  }

  bool parse_error(size_t, const std::string&, const std::exception& error) {
    const std::string_view cause = error.what();
    fail("not valid JSON: {}", cause.substr(cause.find("] ") + 2));
  }

 private:
  bool add(Value value) {
    open_.back().push_back(std::move(value));
    return true;
  }
  bool open() {
    open_.emplace_back();
    return true;
  }
  List close() {
    List parts = std::move(open_.back());
    open_.pop_back();
    return parts;
  }

  std::vector<List> open_ = std::vector<List>(1);
};

class Writer {
 public:
  explicit Writer(const JsonStyle& style) : style_(style) {}

  void write(const Value& value) {
    if (value.is<std::string>()) {
      write_string(value.string());
    } else if (value.is<List>()) {
      write_all('[', ']', value.list(), [&](const Value& item) { write(item); });
    } else if (value.is<Dict>()) {
      write_dict(value.dict().entries());
    } else {
      output += scalar(value);
    }
  }

  std::string output;

 private:
  static std::string scalar(const Value& value) {
    if (value.is<None>()) return "null";
    if (value.is<bool>()) return value.truth() ? "true" : "false";
    if (value.is<LongInteger>()) return repr(value);
    if (!value.defined().is_number()) fail("a {} cannot be written as JSON", value.type_name());
    const std::string number = repr(value);
    if (number.ends_with("inf")) return value.number() < 0 ? "-Infinity" : "Infinity";
    return number == "nan" ? "NaN" : number;
  }

  void write_string(std::string_view string) {
    constexpr std::u32string_view special = U"\"\\\b\f\n\r\t";
    constexpr std::string_view escaped = "\"\\bfnrt";
    output += '"';
    for (const uint32_t character : text::to_utf32(string)) {
      if (const size_t index = special.find(character); index != special.npos) {
        output += {'\\', escaped[index]};
      } else if (character >= 0x20 && (character < 0x7F || !style_.ensure_ascii)) {
        text::append_character(output, character);
      } else if (character < 0x10000) {
        output += fmt::format("\\u{:04x}", character);
      } else {
        const uint32_t bits = character - 0x10000;
        output += fmt::format("\\u{:x}\\u{:x}", 0xD800 + (bits >> 10), 0xDC00 + (bits & 0x3FF));
      }
    }
    output += '"';
  }

  void write_dict(std::vector<Dict::Entry> entries) {
    if (style_.sort_keys) std::ranges::stable_sort(entries, less, &Dict::Entry::first);
    write_all('{', '}', entries, [&](const Dict::Entry& entry) {
      const auto& [key, value] = entry;
      write_string(key.is<std::string>() ? key.string() : scalar(key));
      output += style_.key_separator;
      write(value);
    });
  }

  void write_all(char open, char close, const auto& parts, const auto& write_part) {
    output += open;
    ++depth_;
    for (size_t i = 0; i < parts.size(); ++i) {
      if (i > 0) output += style_.item_separator;
      break_line();
      write_part(parts[i]);
      check_size(output.size());
    }
    --depth_;
    if (!parts.empty()) break_line();
    output += close;
  }

  void break_line() {
    if (!style_.indent) return;
    check_size(output.size() + depth_ * style_.indent->size());
    output += '\n';
    for (size_t level = 0; level < depth_; ++level) output += *style_.indent;
  }

  const JsonStyle& style_;
  size_t depth_ = 0;
};

}  // namespace

Value parse_json(std::string_view source) {
  Builder builder;
  nlohmann::json::sax_parse(source, &builder);
  return builder.result();
}

std::string to_json(const Value& value, const JsonStyle& style) {
  Writer writer(style);
  writer.write(value);
  return std::move(writer.output);
}

}  // namespace snell::jinja
