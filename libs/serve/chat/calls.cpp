#include "serve/chat/calls.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "serve/chat/arguments.hpp"
#include "serve/http/json_text.hpp"

namespace snell::serve {
namespace {

bool is_tool(std::span<const Tool> tools, const OrderedJson& name) {
  return name.is_string() && std::ranges::count(tools, name.get<std::string>(), &Tool::name) > 0;
}

/// The members of an object that is still open give a call if its name has come, and then the start
/// of its arguments.
void read_open_object(std::string_view text, std::span<const Tool> tools, Call& call) {
  if (take_mark(text, R"( "name" : )") != Fit::Yes) return;
  const size_t length = value_length(text);
  const std::optional<OrderedJson> name = parse_if_valid(text.substr(0, length));
  if (length == text.npos || !name || !is_tool(tools, *name)) return;
  text.remove_prefix(length);
  const bool has_arguments = take_mark(text, R"( , "arguments" : )") == Fit::Yes ||
                             take_mark(text, R"( , "parameters" : )") == Fit::Yes;
  if (has_arguments && text.starts_with('{'))
    call = {name->get<std::string>(), std::string(text.substr(0, value_length(text)))};
}

/// {"name": …, "arguments": …}
Fit take_object_call(std::string_view& text, std::span<const Tool> tools, Call& call) {
  const std::string_view rest = after_blanks(text);
  if (!rest.starts_with('{')) return rest.empty() ? Fit::SoFar : Fit::No;
  const size_t length = value_length(rest);
  if (length == rest.npos) {
    read_open_object(rest.substr(1), tools, call);
    return Fit::SoFar;
  }
  const std::optional<OrderedJson> object = parse_if_valid(rest.substr(0, length));
  if (!object || !object->contains("name") || !is_tool(tools, object->at("name"))) return Fit::No;
  call = {object->at("name").get<std::string>(), "{}"};
  const auto is_given = [&](const char* key) {
    return object->contains(key) && !object->at(key).is_null();
  };
  if (const char* key = is_given("arguments") ? "arguments" : "parameters"; is_given(key)) {
    if (!object->at(key).is_object()) return Fit::No;
    call.arguments = member_text(rest.substr(0, length), key);
  } else {
    // Any other member may hold the arguments, and the call must not be made without them.
    for (const auto& [name, value] : object->items()) {
      const bool is_label = value.is_string() && (name == "name" || name == "type" || name == "id");
      if (!is_label && !value.is_null()) return Fit::No;
    }
  }
  text = rest.substr(length);
  return Fit::Yes;
}

Fit take_named_call(std::string_view& text, const CallSyntax& syntax, std::span<const Tool> tools,
                    Call& call) {
  const Tool* named = nullptr;
  for (const Tool& tool : tools) {
    if (tool.name.starts_with(text)) return Fit::SoFar;
    if (text.starts_with(tool.name) && (!named || tool.name.size() > named->name.size()))
      named = &tool;
  }
  if (!named) return Fit::No;
  std::string_view rest = text.substr(named->name.size());
  // The name goes on, and so is another one.
  if (std::isalnum(static_cast<unsigned char>(rest[0])) || rest.find_first_of("_-.") == 0)
    return Fit::No;
  if (const Fit fit = take_mark(rest, syntax.after_name); fit != Fit::Yes) return fit;
  call.name = named->name;
  const Fit fit = take_arguments(rest, syntax.style, named->schema, call.arguments);
  if (fit == Fit::Yes) text = rest;
  return fit;
}

/// A closing mark. The answer may end in its place, or inside it.
Fit take_closing(std::string_view& text, std::string_view pattern, bool at_end) {
  const Fit fit = take_mark(text, pattern);
  if (fit != Fit::SoFar || !at_end) return fit;
  text.remove_prefix(text.size());
  return Fit::Yes;
}

/// A call, after the mark `before`.
Fit take_call(std::string_view& text, std::string_view before, const CallSyntax& syntax,
              std::span<const Tool> tools, bool at_end, Call& call) {
  std::string_view rest = text;
  Fit fit = Fit::No;
  for (const std::string_view start : syntax.starts) {
    if (fit != Fit::Yes) fit = std::max(fit, take_mark(rest, std::string(before).append(start)));
  }
  if (fit == Fit::Yes) {
    fit = syntax.style == ArgumentStyle::BesideName ? take_object_call(rest, tools, call)
                                                    : take_named_call(rest, syntax, tools, call);
  }
  if (fit == Fit::Yes) fit = take_closing(rest, syntax.end, at_end);
  if (fit == Fit::Yes) text = rest;
  return fit == Fit::SoFar && at_end ? Fit::No : fit;
}

}  // namespace

CallList read_calls(std::string_view text, const CallSyntax& syntax, std::span<const Tool> tools,
                    bool at_end) {
  CallList list;
  std::string_view rest = text;
  for (std::string_view before = syntax.list_start;; before = syntax.separator) {
    Call call;
    list.fit = take_call(rest, before, syntax, tools, at_end, call);
    if (list.fit == Fit::SoFar && !call.arguments.empty()) list.unfinished = call;
    if (list.fit != Fit::Yes) break;
    list.calls.push_back(std::move(call));
  }
  if (list.fit == Fit::SoFar || list.calls.empty()) return list;
  list.fit = take_closing(rest, syntax.list_end, at_end) == Fit::SoFar ? Fit::SoFar : Fit::Yes;
  if (syntax.is_whole_answer()) {
    if (rest.find_first_not_of("; \t\r\n") != rest.npos) return {};
    if (!at_end) list.fit = Fit::SoFar;
    rest = {};
  }
  list.length = text.size() - rest.size();
  return list;
}

std::string write_calls(std::span<const Call> calls, const CallSyntax& syntax) {
  std::string text = usual_text(syntax.list_start);
  for (const Call& call : calls) {
    if (&call != calls.data()) text += syntax.separator;
    text += syntax.starts[0];
    text += syntax.style == ArgumentStyle::BesideName
                ? fmt::format(R"({{"name": {}, "{}": {}}})", json_text(call.name), syntax.key,
                              call.arguments)
                : call.name + usual_text(syntax.after_name) + call.arguments;
    text += syntax.end;
  }
  return text.append(syntax.list_end);
}

}  // namespace snell::serve
