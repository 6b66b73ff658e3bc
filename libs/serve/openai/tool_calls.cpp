#include "serve/openai/tool_calls.hpp"

#include <fmt/core.h>

#include "serve/openai/json_text.hpp"
#include "serve/openai/parameters.hpp"

namespace snell::serve {
namespace {

constexpr std::string_view call_start = "<tool_call>";
constexpr std::string_view call_end = "</tool_call>";
constexpr std::string_view thinking_start = "<think>";
constexpr std::string_view thinking_end = "</think>";

/// How the template lays out a message that has so many calls, of the tools "probe1", "probe2" and
/// so on. Empty if it refuses to.
std::string show_calls(const ChatTemplate& layout, int count) try {
  std::string calls;
  for (int number = 1; number <= count; number++) {
    // Mistral's templates want an id of nine characters.
    append_item(calls, fmt::format(R"({{"id": "call{0:05}", "type": "function", "function": )"
                                   R"({{"name": "probe{0}", "arguments": {{"a": 1}}}}}})",
                                   number));
  }
  return layout.render_json(R"({
    "tools": [{"type": "function", "function": {"name": "probe", "description": "",
                                                "parameters": {"type": "object"}}}],
    "messages": [
      {"role": "user", "content": "?"},
      {"role": "assistant", "content": "", "tool_calls": [)" +
                            calls + "]}]}");
} catch (const Error&) {
  return "";
}

}  // namespace

ToolFormat tool_format_of(const ChatTemplate& layout) {
  const std::string shown = show_calls(layout, 1);
  const auto has = [&](const char* text) { return shown.find(text) != std::string::npos; };
  if (has(R"({"name": "probe1", "parameters": {"a": 1}})")) return ToolFormat::Llama;
  const bool is_qwen = has("<tool_call>") && has(R"({"name": "probe1", "arguments": {"a": 1}})");
  return is_qwen ? ToolFormat::Qwen : ToolFormat::None;
}

bool takes_one_call_a_turn(const ChatTemplate& layout) {
  const auto has = [](const std::string& text, const char* name) {
    return text.find(name) != text.npos;
  };
  const std::string two = show_calls(layout, 2);
  return has(show_calls(layout, 1), "probe1") && !(has(two, "probe1") && has(two, "probe2"));
}

bool opens_thinking(std::string_view prompt) {
  return prompt.substr(0, prompt.find_last_not_of(json_blanks) + 1).ends_with(thinking_start);
}

std::optional<ToolCall> ToolCallReader::parse(std::string_view text) const try {
  const OrderedJson value = parse_bounded(text);
  Parameters call(value, "");
  const std::string name = call.required_text("name");
  const char* key = call.find("arguments") ? "arguments" : "parameters";
  const OrderedJson* arguments = call.find(key);
  if (!tools_.names.contains(name) || (arguments && !arguments->is_object())) return std::nullopt;
  return ToolCall{name, std::string(arguments ? member_text(text, key) : "{}")};
} catch (const HttpError&) {
  return std::nullopt;
}

size_t ToolCallReader::length_before_partial(std::string_view tag) const {
  size_t length = held_.size() - std::min(held_.size(), tag.size());
  while (!tag.starts_with(std::string_view(held_).substr(length))) length++;
  return length;
}

std::string ToolCallReader::release(size_t bytes) {
  std::string text = held_.substr(0, bytes);
  held_.erase(0, bytes);
  return text;
}

std::string ToolCallReader::push(std::string_view text, bool at_end, std::vector<ToolCall>& calls) {
  if (tools_.format == ToolFormat::None) return std::string(text);
  held_ += text;
  std::string shown;
  for (bool was_thinking = !is_thinking_; was_thinking != is_thinking_;) {
    was_thinking = is_thinking_;
    shown += is_thinking_                         ? read_thinking(at_end)
             : tools_.format == ToolFormat::Llama ? read_llama(at_end, calls)
                                                  : read_qwen(at_end, calls);
  }
  return shown;
}

std::string ToolCallReader::push_special(std::string_view token) {
  if (token != (is_thinking_ ? thinking_end : thinking_start)) return "";
  is_thinking_ = !is_thinking_;
  return release(held_.size());
}

std::string ToolCallReader::read_thinking(bool at_end) {
  const size_t end = held_.find(thinking_end);
  if (end == held_.npos)
    return release(at_end ? held_.size() : length_before_partial(thinking_end));
  is_thinking_ = false;
  return release(end + thinking_end.size());
}

std::string ToolCallReader::read_llama(bool at_end, std::vector<ToolCall>& calls) {
  size_t at = std::min(held_.find_first_not_of(json_blanks), held_.size());
  const std::string_view start = std::string_view(held_).substr(at);
  is_thinking_ = start.starts_with(thinking_start);
  if (is_thinking_) return "";
  if (!at_end && (start.starts_with('{') || thinking_start.starts_with(start))) return "";
  std::vector<ToolCall> found;
  while (at < held_.size()) {
    const std::string_view rest = std::string_view(held_).substr(at);
    const std::optional<ToolCall> call = parse(rest.substr(0, value_length(rest)));
    if (!call) {
      tools_.format = ToolFormat::None;
      return release(held_.size());
    }
    found.push_back(*call);
    at = held_.find_first_not_of("; \t\r\n", at + value_length(rest));
  }
  calls.insert(calls.end(), found.begin(), found.end());
  return found.empty() ? release(held_.size()) : "";
}

std::string ToolCallReader::read_qwen(bool at_end, std::vector<ToolCall>& calls) {
  // The blanks on either side of a call go with it.
  const auto before_blanks = [&](size_t end) {
    return std::string_view(held_).substr(0, end).find_last_not_of(json_blanks) + 1;
  };
  std::string text;
  for (size_t start; (start = held_.find(call_start)) < held_.find(thinking_start);) {
    const size_t inside =
        std::min(held_.find_first_not_of(json_blanks, start + call_start.size()), held_.size());
    const std::string_view rest = std::string_view(held_).substr(inside);
    if (!rest.empty() && !rest.starts_with('{')) {
      // The tag is only mentioned, and must not hide the tags that follow it.
      text += release(start + call_start.size());
      follows_call_ = false;
      continue;
    }
    // An argument may hold the closing tag.
    const size_t end = rest.find(call_end, value_length(rest));
    if (end == rest.npos && !at_end) return text + release(before_blanks(start));
    const size_t after = end == rest.npos ? held_.size() : inside + end + call_end.size();
    const std::optional<ToolCall> call = parse(rest.substr(0, end));
    const size_t shown = call ? before_blanks(start) : after;
    text += release(after).substr(0, shown);
    if (call) calls.push_back(*call);
    follows_call_ = call.has_value();
  }
  is_thinking_ = held_.find(thinking_start) != held_.npos;
  if (is_thinking_) {
    follows_call_ = false;
    return text + release(held_.find(thinking_start) + thinking_start.size());
  }
  size_t safe =
      at_end ? held_.size()
             : std::min(length_before_partial(call_start), length_before_partial(thinking_start));
  if (!at_end || follows_call_) safe = before_blanks(safe);
  if (safe > 0) follows_call_ = false;
  return text + release(safe);
}

}  // namespace snell::serve
