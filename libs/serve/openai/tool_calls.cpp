#include "serve/openai/tool_calls.hpp"

#include "serve/openai/parameters.hpp"

namespace snell::serve {
namespace {

constexpr std::string_view call_start = "<tool_call>";
constexpr std::string_view call_end = "</tool_call>";
constexpr const char* blanks = " \t\r\n";

/// The length of the JSON object that `text` starts with, or all of it if that never closes.
size_t object_length(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); at++) {
    if (text[at] == '"') in_string = !in_string;
    if (in_string && text[at] == '\\') at++;
    if (in_string) continue;
    depth += (text[at] == '{') - (text[at] == '}');
    if (depth <= 0) return at + 1;
  }
  return text.size();
}

}  // namespace

ToolFormat tool_format_of(const ChatTemplate& layout) try {
  const std::string shown = layout.render_json(R"({
    "tools": [{"type": "function", "function": {"name": "probe", "description": "",
                                                "parameters": {"type": "object"}}}],
    "messages": [
      {"role": "user", "content": "?"},
      {"role": "assistant", "content": "", "tool_calls": [
        {"type": "function", "function": {"name": "probe", "arguments": {"a": 1}}}]}]})");
  const auto has = [&](const char* text) { return shown.find(text) != std::string::npos; };
  if (has(R"({"name": "probe", "parameters": {"a": 1}})")) return ToolFormat::Llama;
  const bool is_qwen = has("<tool_call>") && has(R"({"name": "probe", "arguments": {"a": 1}})");
  return is_qwen ? ToolFormat::Qwen : ToolFormat::None;
} catch (const Error&) {
  return ToolFormat::None;
}

std::optional<ToolCall> ToolCallReader::parse(std::string_view text) const try {
  const OrderedJson value = parse_bounded(text);
  Parameters call(value, "");
  const std::string name = call.required_text("name");
  const OrderedJson* arguments = call.find("arguments");
  if (!arguments) arguments = call.find("parameters");
  if (!tools_.names.contains(name) || (arguments && !arguments->is_object())) return std::nullopt;
  return ToolCall{name, arguments ? arguments->dump() : "{}"};
} catch (const HttpError&) {
  return std::nullopt;
}

std::string ToolCallReader::release(size_t bytes) {
  std::string text = held_.substr(0, bytes);
  held_.erase(0, bytes);
  return text;
}

std::string ToolCallReader::push(std::string_view text, bool at_end, std::vector<ToolCall>& calls) {
  if (tools_.format == ToolFormat::None) return std::string(text);
  held_ += text;
  return tools_.format == ToolFormat::Llama ? read_llama(at_end, calls) : read_qwen(at_end, calls);
}

std::string ToolCallReader::read_llama(bool at_end, std::vector<ToolCall>& calls) {
  size_t at = held_.find_first_not_of(blanks);
  if (!at_end && (at == held_.npos || held_[at] == '{')) return "";
  std::vector<ToolCall> found;
  while (at < held_.size()) {
    const std::string_view rest = std::string_view(held_).substr(at);
    const std::optional<ToolCall> call = parse(rest.substr(0, object_length(rest)));
    if (!call) {
      tools_.format = ToolFormat::None;
      return release(held_.size());
    }
    found.push_back(*call);
    at = held_.find_first_not_of("; \t\r\n", at + object_length(rest));
  }
  calls.insert(calls.end(), found.begin(), found.end());
  return found.empty() ? release(held_.size()) : "";
}

std::string ToolCallReader::read_qwen(bool at_end, std::vector<ToolCall>& calls) {
  // The blanks on either side of a call go with it.
  const auto before_blanks = [&](size_t end) {
    return std::string_view(held_).substr(0, end).find_last_not_of(blanks) + 1;
  };
  std::string text;
  for (size_t start; (start = held_.find(call_start)) != held_.npos;) {
    const size_t inside =
        std::min(held_.find_first_not_of(blanks, start + call_start.size()), held_.size());
    const std::string_view rest = std::string_view(held_).substr(inside);
    // An argument may hold the closing tag.
    const size_t length = rest.starts_with('{') ? object_length(rest) : 0;
    const size_t end = rest.find(call_end, length);
    if (end == rest.npos && !at_end) return text + release(before_blanks(start));
    const size_t after = end == rest.npos ? held_.size() : inside + end + call_end.size();
    const std::optional<ToolCall> call = parse(rest.substr(0, end));
    const size_t shown = call ? before_blanks(start) : after;
    text += release(after).substr(0, shown);
    if (call) calls.push_back(*call);
    follows_call_ = call.has_value();
  }
  size_t safe = held_.size() - std::min(held_.size(), at_end ? 0 : call_start.size());
  while (!call_start.starts_with(std::string_view(held_).substr(safe))) safe++;
  if (!at_end || follows_call_) safe = before_blanks(safe);
  if (safe > 0) follows_call_ = false;
  return text + release(safe);
}

}  // namespace snell::serve
