#include "serve/chat/arguments.hpp"

#include <algorithm>

#include "serve/http/json_text.hpp"

namespace snell::serve {
namespace {

/// A JSON string that lacks its closing quote, for text that `end` has yet to close.
std::string open_string(std::string_view text, std::string_view end) {
  size_t length = text.size() - std::min(text.size(), end.size());
  while (!end.starts_with(text.substr(length))) length++;
  std::string json = json_text(text.substr(0, length));
  json.pop_back();
  return json;
}

Fit take_json_object(std::string_view& text, std::string& json) {
  const size_t length = value_length(text);
  json = text.substr(0, length);
  if (length == text.npos) return Fit::SoFar;
  text.remove_prefix(length);
  return Fit::Yes;
}

Fit take_gemma_object(std::string_view& text, std::string& json) {
  std::string open;  // The brackets that have yet to be closed.
  char last = 0;
  for (std::string_view rest = text; !(rest = after_blanks(rest)).empty();) {
    const char next = rest[0];
    const bool is_key = open.ends_with('{') && (last == '{' || last == ',') && next != '}';
    size_t length = 1;
    if (const Fit quoted = take_mark(rest, gemma_quote); quoted != Fit::No) {
      if (quoted == Fit::SoFar) break;
      length = rest.find(gemma_quote);
      json +=
          length == rest.npos ? open_string(rest, gemma_quote) : json_text(rest.substr(0, length));
      if (length != rest.npos) length += gemma_quote.size();
    } else if (next == '"') {
      length = value_length(rest);
      json += rest.substr(0, length);
    } else if (is_key) {
      length = rest.find(':');
      if (length != rest.npos) json += json_text(before_blanks(rest.substr(0, length)));
    } else {
      if (next == '{' || next == '[') open += next;
      if (next == '}' || next == ']') open.pop_back();
      json += next;
    }
    if (length == rest.npos) break;
    rest.remove_prefix(length);
    last = next;
    if (!open.empty()) continue;
    text = rest;
    return Fit::Yes;
  }
  return Fit::SoFar;
}

std::string type_of(const OrderedJson& value) { return value.type_name(); }

/// Text is a string, unless it spells a value of another type that the parameter may have.
std::string xml_value_as_json(std::string_view text, const std::set<std::string>& types) {
  // Templates show past calls as Python prints them, and models copy that.
  static const std::map<std::string_view, std::string_view> words = {
      {"True", "true"}, {"False", "false"}, {"None", "null"}};
  std::string_view json = before_blanks(after_blanks(text));
  if (words.contains(json)) json = words.at(json);
  const std::optional<OrderedJson> value = parse_if_valid(json);
  const bool is_allowed = value && !value->is_string() &&
                          (!types.contains("string") || types.contains(type_of(*value)));
  return is_allowed ? std::string(json) : json_text(text);
}

Fit take_xml_parameters(std::string_view& text, const OrderedJson& schema, std::string& json) {
  const std::string line_and_end = "\n" + std::string(xml_value_end);
  json = "{";
  for (std::string_view rest = text;; rest = after_blanks(rest)) {
    const Fit more = take_mark(rest, xml_key_start);
    if (more == Fit::No) {
      json += "}";
      text = rest;
      return Fit::Yes;
    }
    const size_t key_end = rest.find('>');
    if (more == Fit::SoFar || key_end == rest.npos) return Fit::SoFar;
    const std::string key(rest.substr(0, key_end));
    json += (json.size() > 1 ? ", " : "") + json_text(key) + ": ";
    rest.remove_prefix(key_end + 1);
    if (rest.starts_with('\n')) rest.remove_prefix(1);
    const bool is_listed = schema.contains("properties") && schema["properties"].contains(key);
    const auto types =
        is_listed ? types_of(schema["properties"][key], schema) : std::set<std::string>();
    const size_t length = rest.find(xml_value_end);
    // The value has not been closed, and would swallow the next parameter.
    if (rest.substr(0, length).find(xml_key_start) != rest.npos) return Fit::No;
    if (length == rest.npos) {
      // The end may have come in part, with its newline or without.
      if (types == std::set<std::string>{"string"})
        json += std::min(open_string(rest, line_and_end), open_string(rest, xml_value_end));
      return Fit::SoFar;
    }
    std::string_view value = rest.substr(0, length);
    if (value.ends_with('\n')) value.remove_suffix(1);
    json += xml_value_as_json(value, types);
    rest.remove_prefix(length + xml_value_end.size());
  }
}

}  // namespace

std::set<std::string> types_of(const OrderedJson& part, const OrderedJson& root) {
  std::set<std::string> types;
  std::set<const OrderedJson*> seen;
  for (std::vector open = {&part}; !open.empty();) {
    const OrderedJson& schema = *open.back();
    open.pop_back();
    if (!schema.is_object() || !seen.insert(&schema).second) continue;
    for (const auto& [keyword, value] : schema.items()) {
      if (keyword == "const") types.insert(type_of(value));
      // A value that is no list iterates as a list of itself.
      for (const OrderedJson& each : value) {
        if (keyword == "enum") types.insert(type_of(each));
        if (keyword == "anyOf" || keyword == "oneOf" || keyword == "allOf") open.push_back(&each);
        if (!each.is_string()) continue;
        const auto& word = each.get_ref<const std::string&>();
        if (keyword == "type") types.insert(word == "integer" ? "number" : word);
        if (keyword != "$ref") continue;
        for (const std::string list : {"$defs", "definitions"}) {
          const std::string name = word.substr(word.rfind('/') + 1);
          if (root.contains(list) && root[list].contains(name)) open.push_back(&root[list][name]);
        }
      }
    }
  }
  return types;
}

Fit take_arguments(std::string_view& text, ArgumentStyle style, std::string_view schema,
                   std::string& json) {
  std::string_view rest = after_blanks(text);
  if (rest.empty()) return Fit::SoFar;
  if (rest[0] != '{' && style != ArgumentStyle::Xml) return Fit::No;
  const Fit fit = rest[0] != '{' ? take_xml_parameters(rest, OrderedJson::parse(schema), json)
                  : style == ArgumentStyle::Gemma ? take_gemma_object(rest, json)
                                                  : take_json_object(rest, json);
  if (fit != Fit::Yes) return fit;
  if (!parse_if_valid(json)) return Fit::No;
  text = rest;
  return Fit::Yes;
}

}  // namespace snell::serve
