#include "jinja/json.hpp"

#include <cmath>

#include "formats/json.hpp"
#include "jinja/operators.hpp"
#include "jinja/printing.hpp"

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

OrderedJson scalar_json(const Value& value) {
  if (value.is<None>()) return nullptr;
  if (value.is<bool>()) return value.truth();
  if (!value.defined().is_number() && !value.is<LongInteger>()) {
    fail("a {} cannot be written as JSON", value.type_name());
  }
  if (value.is<double>() && !std::isfinite(value.number())) return json_number(value.number());
  // nlohmann-json's digits and exponents are not always Python's.
  return verbatim_json(repr(value));
}

OrderedJson document_of(const Value& value, bool sort_keys) {
  check_time();
  if (value.is<std::string>()) return value.string();
  if (value.is<List>()) {
    OrderedJson::array_t items;
    for (const Value& item : value.list()) items.push_back(document_of(item, sort_keys));
    return items;
  }
  if (!value.is<Dict>()) return scalar_json(value);
  std::vector<Dict::Entry> entries = value.dict().entries();
  if (sort_keys) std::ranges::stable_sort(entries, less, &Dict::Entry::first);
  // Members are appended without a search, since Python writes both of the keys 1 and '1'.
  OrderedJson::object_t members;
  members.reserve(entries.size());
  for (const auto& [key, member] : entries) {
    members.emplace_back(key.is<std::string>() ? key.string() : json_text(scalar_json(key)),
                         document_of(member, sort_keys));
  }
  return members;
}

}  // namespace

Value parse_json(std::string_view source) {
  Builder builder;
  nlohmann::json::sax_parse(source, &builder);
  return builder.result();
}

std::string to_json(const Value& value, JsonStyle style, bool sort_keys) {
  style.check_size = [](size_t bytes) { check_size(bytes); };
  return json_text(document_of(value, sort_keys), style);
}

}  // namespace snell::jinja
