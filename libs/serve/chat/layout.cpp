#include "serve/chat/layout.hpp"

#include <algorithm>

#include "formats/json.hpp"
#include "serve/chat/history.hpp"
#include "serve/http/json_text.hpp"

namespace snell::serve {
namespace {

/// Put at the end of a message, it shows where that message ends in the template's text.
constexpr std::string_view end_mark = "SnellEndOfMessage";

bool has_text(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

std::string after_end_mark(const std::string& text) {
  const size_t mark = text.rfind(end_mark);
  return mark == text.npos ? "" : text.substr(mark + end_mark.size());
}

/// A question that the assistant answers with so many calls, of "probe1", "probe2" and so on.
Chat chat_with_calls(int count) {
  Chat chat{.messages = {{"user", std::string(end_mark)}}};
  chat.use.tools = {{.definition = R"({"type": "function", "function": {"name": "probe0",
    "description": "", "parameters": {"type": "object", "properties": {}}}})"}};
  if (count > 0) chat.messages.push_back({"assistant"});
  for (int number = 1; number <= count; number++) {
    const std::string name = "probe" + std::to_string(number);
    chat.messages.back().calls.push_back({name, R"({"a": 1})", "id_" + name + "_id"});
  }
  return chat;
}

/// Whether `text` has the first call of `chat_with_calls` in this syntax.
bool is_written_in(std::string_view text, const CallSyntax& syntax) {
  const Tool tool{"probe1", "{}"};
  // What follows the JSON may be the end of the turn, which is no part of a call.
  if (syntax.style != ArgumentStyle::Xml) text = text.substr(0, text.rfind('}') + 1);
  for (size_t at = 0; at < text.size(); at++) {
    const CallList list = read_calls(text.substr(at), syntax, {&tool, 1}, true);
    if (list.fit == Fit::Yes) return !syntax.is_whole_answer() || has_text(text, syntax.key);
  }
  return false;
}

void add_description(Tool& tool) {
  const std::string_view function = member_text(tool.definition, "function");
  if (member_text(function, "description").starts_with('"')) return;
  tool.definition.insert(&function.back() - tool.definition.data(), R"(, "description": "")");
}

Thinking thinking_after(std::string_view text, const ThinkingSyntax& syntax) {
  const size_t start = text.rfind(syntax.start);
  // Where each part is a message of its own, the mark that ends thinking also starts every answer.
  if (start == text.npos && !syntax.text_start.empty()) return Thinking::Unknown;
  if (has_text(text.substr(start == text.npos ? 0 : start), syntax.end)) return Thinking::Closed;
  return start == text.npos ? Thinking::Unknown : Thinking::Open;
}

}  // namespace

ChatLayout::ChatLayout(ChatTemplate source) : template_(std::move(source)) {
  // A template that refuses even a plain question gets conversations as they are.
  const bool refuses = try_render({.messages = {{"user", "?"}}}).empty();
  const auto shows = [&](const ChatMessages& messages) {
    return refuses || has_text(try_render({messages}), "probe");
  };
  shows_system_ = shows({{"system", "probe"}, {"user", "?"}});
  shows_later_system_ = shows({{"system", "!"}, {"system", "probe"}, {"user", "?"}});
  find_how_calls_are_shown();
  find_how_thinking_is_shown();
}

void ChatLayout::find_how_calls_are_shown() {
  const auto shown = [&](int count, const std::string& text = "") {
    Chat chat = chat_with_calls(count);
    chat.messages.back().content = text;
    if (!text.empty()) chat.messages.back().fields["reasoning_content"] = "why";
    if (needs_short_ids_) shorten_ids(chat.messages);
    return after_end_mark(try_render(chat));
  };
  const std::string tools = try_render(chat_with_calls(0));
  shows_tools_ = has_text(tools, "probe0");
  Chat undescribed = chat_with_calls(0);
  undescribed.use.tools[0].definition = R"({"type": "function", "function": {"name": "probe0"}})";
  needs_descriptions_ = shows_tools_ && try_render(undescribed).empty();
  for (const auto& way : {std::pair{false, false}, {true, false}, {false, true}}) {
    std::tie(needs_short_ids_, takes_arguments_as_text_) = way;
    const std::string one = shown(1);
    if (!has_text(one, "probe1")) continue;
    const auto found = std::ranges::find_if(
        call_syntaxes(), [&](const CallSyntax& each) { return is_written_in(one, each); });
    shows_calls_ = true;
    calls_ = found == call_syntaxes().end() ? nullptr : &*found;
    takes_one_call_a_turn_ = !has_text(shown(2), "probe1") || !has_text(shown(2), "probe2");
    const std::string both = shown(1, "probe3");
    shows_text_before_calls_ = both.find("probe3") < both.find("probe1");
    return;
  }
  // Some templates only tell the model how to call, and take past calls as text.
  for (const CallSyntax& each : call_syntaxes()) {
    const std::string mark = each.first_tag();
    if (each.style != ArgumentStyle::BesideName || mark.empty() || !has_text(tools, mark)) continue;
    calls_ = &each;
    return;
  }
  shows_tools_ = false;
}

void ChatLayout::find_how_thinking_is_shown() {
  std::string shown;
  for (const bool wanted : {false, true})
    shown += try_render({.messages = {{"user", "?"}}, .wants_thinking = wanted});
  Chat chat = chat_with_calls(shows_calls_ ? 1 : 0);
  chat.messages.resize(2, {"assistant", "!"});
  chat.messages[1].fields["reasoning_content"] = "why";
  shown += try_render(chat);
  for (const ThinkingSyntax& each : thinking_syntaxes()) {
    if (!has_text(shown, each.start) && !has_text(shown, each.end)) continue;
    thinking_ = &each;
    may_think_ = true;
    return;
  }
  // Others only cut the thinking out of past answers.
  const std::string past = try_render(
      {.messages = {{"user", "?"}, {"assistant", "<think>probe1</think>probe2"}, {"user", "?"}}});
  may_think_ = has_text(past, "probe2") && !has_text(past, "probe1");
}

std::string ChatLayout::render(const Chat& chat) const {
  OrderedJson variables = {{"add_generation_prompt", chat.starts_answer()}};
  if (chat.wants_thinking) variables["enable_thinking"] = *chat.wants_thinking;
  for (const auto& [name, value] : chat.variables) variables[name] = verbatim_json(value);
  for (const Tool& tool : chat.use.tools)
    variables["tools"].push_back(verbatim_json(tool.definition));
  for (const ChatMessage& message : chat.messages) {
    OrderedJson shown = {{"role", message.role}, {"content", message.content}};
    for (const auto& [name, value] : message.fields) shown[name] = value;
    for (const auto& [name, text, id] : message.calls) {
      const OrderedJson arguments =
          takes_arguments_as_text_ ? OrderedJson(text) : verbatim_json(text);
      shown["tool_calls"].push_back({{"id", id},
                                     {"type", "function"},
                                     {"function", {{"name", name}, {"arguments", arguments}}}});
    }
    variables["messages"].push_back(std::move(shown));
  }
  return template_.render_json(json_text(variables));
}

std::string ChatLayout::try_render(const Chat& chat) const try {
  return render(chat);
} catch (const Error&) {
  return "";
}

void ChatLayout::adapt(Chat& chat) const {
  if (!chat.use.tools.empty() && !calls_)
    throw Error("the chat template writes calls of tools in a way that Snell cannot read");
  chat.messages = with_results_in_order(chat.messages, takes_one_call_a_turn_);
  if (!shows_text_before_calls_) move_text_beside_calls(chat.messages);
  if (!shows_later_system_) keep_one_system_message(chat.messages);
  if (needs_descriptions_) std::ranges::for_each(chat.use.tools, add_description);
  if (shows_calls_ && needs_short_ids_) shorten_ids(chat.messages);
  if (!shows_calls_) write_out_calls(chat.messages, *calls_);
  if (!shows_calls_ && !shows_tools_) give_role_to_user(chat.messages, "tool");
  if (!shows_tools_ && !chat.use.tools.empty()) {
    describe_tools(chat.messages, chat.use.tools, *calls_);
    chat.use.tools.clear();
  }
  if (!shows_system_) give_role_to_user(chat.messages, "system");
}

std::string ChatLayout::render_open(Chat chat) const {
  chat.messages.back().content += end_mark;
  const std::string text = render(chat);
  if (!has_text(text, end_mark)) throw Error("the chat template leaves the last message out");
  return text.substr(0, text.rfind(end_mark));
}

std::string ChatLayout::text_after_history(Chat chat) const {
  if (chat.continues && chat.messages.size() == 1) return render(chat);
  chat.messages[chat.messages.size() - 1 - chat.continues].content += end_mark;
  return after_end_mark(render(chat));
}

ChatPrompt ChatLayout::lay_out(Chat chat) const {
  ChatPrompt prompt{.syntax = {.thinking = thinking_,
                               .state = Thinking::Unknown,
                               .may_think = may_think_,
                               .calls = chat.use.tools.empty() ? nullptr : calls_,
                               .use = chat.use,
                               .may_open_thinking = !chat.continues}};
  adapt(chat);
  prompt.text = chat.continues ? render_open(chat) : render(chat);
  Thinking& state = prompt.syntax.state;
  // A user's own text may have the marks too, and opens nothing.
  if (thinking_after(prompt.text, *thinking_) != Thinking::Unknown)
    state = thinking_after(text_after_history(chat), *thinking_);
  // Some templates have no switch for it, so the prompt gets a thought that is empty.
  if (chat.wants_thinking == false && may_think_ && state != Thinking::Closed &&
      chat.starts_answer()) {
    if (state == Thinking::Unknown) prompt.text += thinking_->start;
    prompt.text += thinking_->end;
    state = Thinking::Closed;
  }
  return prompt;
}

}  // namespace snell::serve
