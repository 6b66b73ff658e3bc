#include "serve/chat/rules.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "serve/chat/arguments.hpp"
#include "serve/http/json_text.hpp"

namespace snell::serve {
namespace {

Constraint in_order(std::vector<Constraint> parts) {
  return Constraint::sequence(std::move(parts));
}
Constraint at_most_once(const Constraint& part) { return Constraint::repeat(part, 0, 1); }
Constraint few_blanks() {
  static const Constraint blanks = Constraint::regex("[ \n]{0,2}");
  return blanks;
}

/// The model chooses the blanks, since two of one family may differ in them.
Constraint mark(std::string_view pattern) {
  std::vector<Constraint> parts;
  const std::string text = usual_text(pattern);
  for (size_t at = 0; at <= text.size();) {
    const size_t end = std::min(text.find_first_of(" \n", at), text.size());
    if (at > 0) parts.push_back(few_blanks());
    parts.push_back(Constraint::literal(text.substr(at, end - at)));
    at = end + 1;
  }
  return in_order(std::move(parts));
}

bool has_only(const OrderedJson& schema, std::initializer_list<std::string_view> keywords) {
  if (!schema.is_object()) return false;
  return std::ranges::all_of(schema.get_ref<const OrderedJson::object_t&>(),
                             [&](const auto& member) {
                               const std::string& name = member.first;
                               return std::ranges::count(keywords, name) > 0 || name == "title" ||
                                      name == "description" || name == "default";
                             });
}

/// A parameter's value in XML, where a string has no quotes. Unset if that cannot be enforced.
std::optional<Constraint> xml_value(std::string_view text, const OrderedJson& part,
                                    const OrderedJson& root, std::string_view definitions) {
  std::set<std::string> types = types_of(part, root);
  if (!types.empty() && !types.contains("string")) {
    // Any reference but one to a definition would now mean another part.
    if (text.find(R"("#")") != text.npos || text.find("#/properties") != text.npos) return {};
    return Constraint::json_schema(
        fmt::format(R"({{"$defs": {}, "allOf": [{}]}})", definitions, text));
  }
  if (types == std::set<std::string>{"string"} && has_only(part, {"type", "enum"}) &&
      part.contains("enum")) {
    std::vector<Constraint> words;
    for (const OrderedJson& word : part["enum"])
      words.push_back(Constraint::literal(word.get<std::string>()));
    return Constraint::choice(std::move(words));
  }
  const auto is_bare = [](const OrderedJson& each) { return has_only(each, {"type"}); };
  const bool is_any_string =
      is_bare(part) || (has_only(part, {"anyOf"}) && std::ranges::all_of(part["anyOf"], is_bare));
  if (is_any_string)
    return Constraint::text_without({std::string(xml_value_end), std::string(xml_key_start)});
  return {};
}

/// Unset if the schema cannot be enforced in XML.
std::optional<Constraint> xml_arguments(const std::string& text) {
  const OrderedJson schema = OrderedJson::parse(text);
  if (!has_only(schema,
                {"type", "properties", "required", "additionalProperties", "$defs", "$schema"}) ||
      !schema.contains("properties") || text.find("#/definitions") != text.npos)
    return {};
  const std::string_view definitions = schema.contains("$defs") ? member_text(text, "$defs") : "{}";
  auto required = schema.value("required", std::set<std::string>());
  const auto texts = member_texts(member_text(text, "properties"));
  // Each parameter is compiled with all of the definitions.
  constexpr size_t most_bytes = 256 << 10;
  if (texts.size() * definitions.size() > most_bytes) return {};
  std::vector<Constraint> parameters;
  for (const auto& [key, part] : schema["properties"].items()) {
    const std::optional<Constraint> value = xml_value(texts.at(key), part, schema, definitions);
    if (!value || key.find('>') != key.npos) return {};
    const Constraint parameter =
        in_order({Constraint::literal(fmt::format("{}{}>\n", xml_key_start, key)), *value,
                  Constraint::literal(fmt::format("\n{}\n", xml_value_end))});
    parameters.push_back(required.erase(key) > 0 ? parameter : at_most_once(parameter));
  }
  return required.empty() ? std::optional(in_order(std::move(parameters))) : std::nullopt;
}

/// Where the style cannot enforce the schema, the arguments are JSON, which is read in every style.
Constraint arguments_of(const Tool& tool, ArgumentStyle style) try {
  // The schema need not say that the arguments are an object.
  std::string schema = tool.schema;
  const auto members = member_texts(schema);
  if (!members.contains("type"))
    schema.insert(schema.rfind('}'),
                  members.empty() ? R"("type": "object")" : R"(, "type": "object")");
  else if (members.at("type") != R"("object")")
    throw Error(R"(its 'type' must be "object")");
  const Constraint json = Constraint::json_schema(schema);
  return style == ArgumentStyle::Xml ? xml_arguments(schema).value_or(json) : json;
} catch (const Error& error) {
  if (!tool.is_strict) return Constraint::json_object();
  throw Error(fmt::format("the schema of '{}' cannot be enforced: {}", tool.name, error.what()));
}

Constraint one_call(const Tool& tool, const CallSyntax& syntax) {
  const Constraint arguments = arguments_of(tool, syntax.style);
  if (syntax.style != ArgumentStyle::BesideName)
    return in_order({Constraint::literal(tool.name), mark(syntax.after_name), arguments});
  return in_order({Constraint::literal(
                       fmt::format(R"({{"name": {}, "{}": )", json_text(tool.name), syntax.key)),
                   arguments, Constraint::literal("}")});
}

Constraint call_list(const CallSyntax& syntax, const ToolUse& use) {
  std::vector<Constraint> choices;
  for (const Tool& tool : use.tools) {
    if (use.only.value_or(tool.name) == tool.name) choices.push_back(one_call(tool, syntax));
  }
  const Constraint call =
      in_order({mark(syntax.starts[0]), Constraint::choice(std::move(choices)), mark(syntax.end)});
  std::vector parts = {mark(syntax.list_start), call};
  if (use.is_parallel && !use.only && !syntax.is_single)
    parts.push_back(Constraint::repeat(in_order({mark(syntax.separator), call}), 0, std::nullopt));
  parts.push_back(mark(syntax.list_end));
  return in_order(std::move(parts));
}

/// Text that the reader cannot take for a call.
Constraint text_with_no_call(const CallSyntax& syntax) {
  if (syntax.is_whole_answer()) return Constraint::regex(R"(\s*[^{\s][\s\S]*)");
  return Constraint::text_without({syntax.first_tag()});
}

}  // namespace

std::optional<Constraint> constraint_on_answer(AnswerSyntax& syntax,
                                               const std::optional<Constraint>& text) {
  const ToolUse& use = syntax.use;
  if (!text && !use.is_required && std::ranges::none_of(use.tools, &Tool::is_strict)) return {};
  const std::string_view text_start = syntax.thinking->text_start;
  std::vector<Constraint> answers;
  if (syntax.calls) answers.push_back(call_list(*syntax.calls, use));
  if (!use.is_required) {
    std::vector parts = {mark(text_start), text ? *text : text_with_no_call(*syntax.calls)};
    if (!text && text_start.empty() && !syntax.calls->is_whole_answer())
      parts.push_back(at_most_once(answers[0]));
    answers.push_back(in_order(std::move(parts)));
  }
  const Constraint answer = Constraint::choice(std::move(answers));
  const bool is_open = syntax.state == Thinking::Open;
  syntax.may_open_thinking = is_open || (syntax.state == Thinking::Unknown && syntax.may_think);
  if (!syntax.may_open_thinking) return answer;
  const std::string_view start = syntax.thinking->start;
  return Constraint::after_thinking(answer, is_open ? start : "", start, syntax.thinking->end);
}

}  // namespace snell::serve
