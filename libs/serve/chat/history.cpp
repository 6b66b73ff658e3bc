#include "serve/chat/history.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <list>
#include <utility>

namespace snell::serve {
namespace {

constexpr const char* result_id = "tool_call_id";

/// For each call, the place of its result, if it has one. A result is found by its id. Those whose
/// id is that of no call go, in their order, to the calls that are left.
std::vector<std::optional<size_t>> match_results(std::span<const Call> calls,
                                                 std::span<const ChatMessage> results) {
  std::multimap<std::string, size_t> unanswered;
  for (size_t call = 0; call < calls.size(); call++) unanswered.emplace(calls[call].id, call);
  std::vector<std::optional<size_t>> places(calls.size());
  std::list<size_t> strays;
  for (size_t result = 0; result < results.size(); result++) {
    const auto& fields = results[result].fields;
    const auto [call, end] =
        unanswered.equal_range(fields.contains(result_id) ? fields.at(result_id) : "");
    if (call == end) {
      strays.push_back(result);
    } else {
      places[call->second] = result;
      unanswered.erase(call);
    }
  }
  for (std::optional<size_t>& place : places) {
    if (place || strays.empty()) continue;
    place = strays.front();
    strays.pop_front();
  }
  return places;
}

/// Adds the message to `list`, and its results in the order of its calls.
void append_with_results(ChatMessages& list, const ChatMessage& message,
                         std::span<const ChatMessage> results, bool one_call_a_turn) {
  const std::vector<std::optional<size_t>> places = match_results(message.calls, results);
  std::vector<bool> is_shown(results.size());
  list.push_back(message);
  for (size_t call = 0; call < places.size(); call++) {
    if (one_call_a_turn)
      (call == 0 ? list.back() : list.emplace_back(message.role)).calls = {message.calls[call]};
    if (!places[call]) continue;
    list.push_back(results[*places[call]]);
    is_shown[*places[call]] = true;
  }
  for (size_t result = 0; result < results.size(); result++) {
    if (!is_shown[result]) list.push_back(results[result]);
  }
}

}  // namespace

ChatMessages with_results_in_order(const ChatMessages& messages, bool one_call_a_turn) {
  const auto is_result = [](const ChatMessage& each) { return each.role == "tool"; };
  ChatMessages list;
  for (auto next = messages.begin(); next != messages.end();) {
    const ChatMessage& message = *next++;
    const auto end =
        message.calls.empty() ? next : std::find_if_not(next, messages.end(), is_result);
    append_with_results(list, message, {next, end}, one_call_a_turn);
    next = end;
  }
  return list;
}

void move_text_beside_calls(ChatMessages& messages) {
  for (ChatMessage& message : messages) {
    if (message.calls.empty() || message.content.empty()) continue;
    std::string thought;
    for (const char* name : {"reasoning", "thinking", "reasoning_content"}) {
      if (auto field = message.fields.extract(name)) thought = field.mapped();
    }
    add_paragraph(thought, std::exchange(message.content, ""));
    message.fields["reasoning_content"] = thought;
  }
}

void keep_one_system_message(ChatMessages& messages) {
  const auto later =
      std::ranges::find_if(messages, [](const ChatMessage& each) { return each.role != "system"; });
  ChatMessages rest(later, messages.end());
  give_role_to_user(rest, "system");
  if (later != messages.begin()) {
    rest.insert(rest.begin(), {"system"});
    for (auto each = messages.begin(); each != later; ++each)
      add_paragraph(rest[0].content, each->content);
  }
  messages = std::move(rest);
}

void shorten_ids(ChatMessages& messages) {
  std::map<std::string, size_t> numbers;
  const auto shorten = [&](std::string& id) {
    id = fmt::format("c{:08}", numbers.try_emplace(id, numbers.size()).first->second);
  };
  for (ChatMessage& message : messages) {
    for (Call& call : message.calls) shorten(call.id);
    if (message.role == "tool") shorten(message.fields[result_id]);
  }
}

void describe_tools(ChatMessages& messages, std::span<const Tool> tools, const CallSyntax& syntax) {
  std::string text = "You can use these tools:\n<tools>\n";
  for (const Tool& tool : tools) text += tool.definition + "\n";
  const Call example{"NAME", R"({"KEY": VALUE})"};
  text += "</tools>\n\nTo use one, write its name and its arguments like this:\n" +
          write_calls({&example, 1}, syntax);
  if (messages.front().role != "system") messages.insert(messages.begin(), {"system"});
  add_paragraph(messages.front().content, text);
}

void write_out_calls(ChatMessages& messages, const CallSyntax& syntax) {
  for (ChatMessage& message : messages) {
    if (!message.calls.empty()) add_paragraph(message.content, write_calls(message.calls, syntax));
    message.calls.clear();
  }
}

void give_role_to_user(ChatMessages& messages, std::string_view role) {
  ChatMessages joined;
  bool last_was_given = false;
  for (ChatMessage& message : messages) {
    const bool is_given = message.role == role;
    if (is_given && role == "tool")
      message.content = fmt::format("<tool_response>\n{}\n</tool_response>", message.content);
    if (is_given) message = {"user", message.content};
    // Many templates refuse two of the user's messages in a row.
    const bool follows_user = !joined.empty() && joined.back().role == "user";
    if (follows_user && message.role == "user" && (is_given || last_was_given)) {
      add_paragraph(joined.back().content, message.content);
    } else {
      joined.push_back(std::move(message));
    }
    last_was_given = is_given;
  }
  messages = std::move(joined);
}

}  // namespace snell::serve
