#include "serve/openai/tool_calls.hpp"

#include <fmt/core.h>

#include <algorithm>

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
  OrderedJson chat = OrderedJson::parse(R"({
    "tools": [{"type": "function", "function": {"name": "probe", "description": "",
                                                "parameters": {"type": "object"}}}],
    "messages": [{"role": "user", "content": "?"}, {"role": "assistant", "content": ""}]})");
  for (int number = 1; number <= count; number++) {
    // Mistral's templates want an id of nine characters.
    chat["messages"][1]["tool_calls"].push_back(
        {{"id", fmt::format("call{:05}", number)},
         {"type", "function"},
         {"function", {{"name", fmt::format("probe{}", number)}, {"arguments", {{"a", 1}}}}}});
  }
  return layout.render_json(json_text(chat));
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

Thinking thinking_after(std::string_view generation_prompt) {
  const size_t start = generation_prompt.rfind(thinking_start);
  const bool has_start = start != std::string_view::npos;
  if (generation_prompt.find(thinking_end, has_start ? start : 0) != std::string_view::npos)
    return Thinking::Closed;
  return has_start ? Thinking::Open : Thinking::Unknown;
}

std::optional<ToolCall> ToolCallReader::parse(std::string_view text) const try {
  const OrderedJson value = parse_bounded(text);
  Parameters call(value, "");
  const std::string name = call.required_text("name");
  const char* key = call.find("arguments") ? "arguments" : "parameters";
  const OrderedJson* arguments = call.find(key);
  if (!tools_.names.contains(name) || (arguments && !arguments->is_object())) return std::nullopt;
  if (arguments) return ToolCall{name, std::string(member_text(text, key))};
  // Any other member may hold the arguments, and the call must not be made without them.
  for (const char* label : {"type", "id"}) call.text(label);
  call.refuse_the_rest();
  return ToolCall{name, "{}"};
} catch (const HttpError&) {
  return std::nullopt;
}

std::string_view ToolCallReader::after_blanks(size_t at) const {
  return std::string_view(held_).substr(
      std::min(held_.find_first_not_of(json_blanks, at), held_.size()));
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
  if (is_at_start_) {
    const std::string_view start = after_blanks(0);
    if (start.starts_with(thinking_start)) {
      thinking_ = Thinking::Open;
    } else if (!at_end && thinking_start.starts_with(start)) {
      return "";
    }
    is_at_start_ = false;
  }
  std::string shown = thinking_ == Thinking::Open ? read_thinking(at_end) : "";
  if (thinking_ == Thinking::Open) return shown;
  if (tools_.format == ToolFormat::Llama) return shown + read_llama(at_end, calls);
  if (thinking_ == Thinking::Unknown) shown += read_unopened_thinking(at_end);
  return shown + read_qwen(at_end, calls);
}

std::string ToolCallReader::push_special(std::string_view token) {
  const bool opens = token == thinking_start && is_at_start_;
  if (!opens && (token != thinking_end || thinking_ == Thinking::Closed)) return "";
  thinking_ = opens ? Thinking::Open : Thinking::Closed;
  is_at_start_ = false;
  return release(held_.size());
}

std::string ToolCallReader::read_thinking(bool at_end) {
  const size_t end = held_.find(thinking_end);
  if (end == held_.npos)
    return release(at_end ? held_.size() : length_before_partial(thinking_end));
  thinking_ = Thinking::Closed;
  return release(end + thinking_end.size());
}

std::string ToolCallReader::read_unopened_thinking(bool at_end) {
  // A </think> in a call's arguments closes nothing.
  for (size_t from = 0;;) {
    const size_t tag = find_call_tag(from);
    const size_t end = std::string_view(held_).substr(0, tag).find(thinking_end, from);
    if (end != held_.npos) {
      thinking_ = Thinking::Closed;
      return release(end + thinking_end.size());
    }
    if (tag == held_.npos || !at_end) return "";
    from = read_tagged(tag).end;
  }
}

std::string ToolCallReader::read_llama(bool at_end, std::vector<ToolCall>& calls) {
  const std::string_view start = after_blanks(0);
  if (!at_end && (start.empty() || start.starts_with('{'))) return "";
  size_t at = held_.size() - start.size();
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

size_t ToolCallReader::find_call_tag(size_t from) const {
  for (size_t at; (at = held_.find(call_start, from)) != held_.npos;) {
    from = at + call_start.size();
    const std::string_view rest = after_blanks(from);
    if (rest.empty() || rest.starts_with('{')) return at;
  }
  return held_.npos;
}

ToolCallReader::Tagged ToolCallReader::read_tagged(size_t start) const {
  const Tagged no_call{start + call_start.size(), std::nullopt};
  const std::string_view inside = after_blanks(no_call.end);
  const size_t length = value_length(inside);
  const std::string_view rest = after_blanks(held_.size() - inside.size() + length);
  // The answer may end without the closing tag.
  if (!rest.empty() && !rest.starts_with(call_end)) return no_call;
  const std::optional<ToolCall> call = parse(inside.substr(0, length));
  if (!call) return no_call;
  return {std::min(held_.size() - rest.size() + call_end.size(), held_.size()), call};
}

std::string ToolCallReader::read_qwen(bool at_end, std::vector<ToolCall>& calls) {
  // The blanks before a call go with it, as do those that end the answer after one.
  const auto before_blanks = [&](size_t end) {
    return std::string_view(held_).substr(0, end).find_last_not_of(json_blanks) + 1;
  };
  if (!at_end) {
    return release(before_blanks(std::min({find_call_tag(0), length_before_partial(call_start),
                                           length_before_partial(thinking_end)})));
  }
  std::string text;
  for (size_t start; (start = find_call_tag(0)) != held_.npos;) {
    const auto [end, call] = read_tagged(start);
    const size_t shown = call ? before_blanks(start) : end;
    text += release(end).substr(0, shown);
    if (!call) continue;
    calls.push_back(*call);
    if (after_blanks(0).empty()) held_.clear();
  }
  return text + release(held_.size());
}

}  // namespace snell::serve
