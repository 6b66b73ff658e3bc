#include "serve/openai/messages.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <list>
#include <map>
#include <utility>

#include "serve/openai/json_text.hpp"

namespace snell::serve {
namespace {

struct PastCall {
  std::string id;
  std::string json;  ///< Text, so that the arguments stay as they were written.
};

struct PastMessage {
  OrderedJson members;  ///< All but the calls.
  std::vector<PastCall> calls;

  std::string json() const {
    std::string text = members.dump();
    std::string list;
    for (const PastCall& call : calls) append_item(list, call.json);
    if (!list.empty()) text.insert(text.size() - 1, R"(,"tool_calls":[)" + list + "]");
    return text;
  }
};

std::string read_content(Parameters& message) {
  const OrderedJson* content = message.find("content");
  if (!content || !content->is_array()) return message.text("content").value_or("");
  std::string text;
  const char* separator = "";
  for (Parameters& part : message.objects("content")) {
    part.only("type", R"("text")");
    text += std::exchange(separator, "\n") + part.required_text("text");
  }
  return text;
}

PastCall read_past_call(Parameters& call, std::string_view text) {
  call.only("type", R"("function")");
  Parameters function = call.object("function");
  const OrderedJson* given = function.find("arguments");
  std::string arguments = given && given->is_object()
                              ? std::string(member_text(member_text(text, "function"), "arguments"))
                              : function.text("arguments").value_or("");
  if (arguments.find_first_not_of(json_blanks) == arguments.npos) arguments = "{}";
  try {
    parse_bounded(arguments);
  } catch (const HttpError& error) {
    throw function.error("arguments", fmt::format("cannot be read: {}", error.what()));
  }
  const std::string id = call.text("id").value_or("");
  return {id,
          fmt::format(R"({{"id":{},"type":"function","function":{{"name":{},"arguments":{}}}}})",
                      json_string(id), json_string(function.required_text("name")), arguments)};
}

PastMessage read_message(Parameters& message, std::string_view text) {
  std::string role = message.required_text("role");
  if (role == "developer") role = "system";
  if (role != "system" && role != "user" && role != "assistant" && role != "tool") {
    throw message.error("role", "must be system, developer, user, assistant or tool");
  }
  if (role != "assistant" && role != "tool") message.required("content");
  PastMessage result;
  result.members = {{"role", role}, {"content", read_content(message)}};
  for (const char* name : {"name", "tool_call_id", "reasoning_content", "thinking", "reasoning"}) {
    if (const auto value = message.text(name)) result.members[name] = *value;
  }
  const std::vector<std::string_view> calls = item_texts(member_text(text, "tool_calls"));
  for (Parameters& call : message.objects("tool_calls"))
    result.calls.push_back(read_past_call(call, calls.at(result.calls.size())));
  // Clients send an answer back as they got it.
  for (const char* name : {"annotations", "parsed", "refusal"}) message.find(name);
  message.refuse_the_rest();
  return result;
}

/// For each call, the place of its result, if it has one. A result is found by its id. Those whose
/// id is that of no call go, in their order, to the calls that are left.
std::vector<std::optional<size_t>> match_results(const std::vector<PastCall>& calls,
                                                 const std::vector<PastMessage>& results) {
  std::multimap<std::string, size_t> unanswered;
  for (size_t call = 0; call < calls.size(); call++) unanswered.emplace(calls[call].id, call);
  std::vector<std::optional<size_t>> places(calls.size());
  std::list<size_t> strays;
  for (size_t result = 0; result < results.size(); result++) {
    const auto [call, end] =
        unanswered.equal_range(results[result].members.value("tool_call_id", ""));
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

/// Adds a turn for each of the message's calls to `list`, and the results after their calls.
void append_call_by_call(std::string& list, const PastMessage& message,
                         const std::vector<PastMessage>& results) {
  const std::vector<std::optional<size_t>> places = match_results(message.calls, results);
  const OrderedJson silent = {{"role", message.members["role"]}, {"content", ""}};
  std::vector<bool> is_shown(results.size());
  for (size_t call = 0; call < places.size(); call++) {
    append_item(list,
                PastMessage{call == 0 ? message.members : silent, {message.calls[call]}}.json());
    if (!places[call]) continue;
    append_item(list, results[*places[call]].json());
    is_shown[*places[call]] = true;
  }
  for (size_t result = 0; result < results.size(); result++) {
    if (!is_shown[result]) append_item(list, results[result].json());
  }
}

}  // namespace

std::string read_messages(Parameters& body, std::string_view text, bool one_call_a_turn) {
  std::vector<PastMessage> messages;
  const std::vector<std::string_view> texts = item_texts(member_text(text, "messages"));
  for (Parameters& message : body.objects("messages"))
    messages.push_back(read_message(message, texts.at(messages.size())));
  if (messages.empty()) throw body.error("messages", "must have a message");
  const auto is_result = [](const PastMessage& each) { return each.members["role"] == "tool"; };
  std::string list;
  for (auto next = messages.begin(); next != messages.end();) {
    const PastMessage& message = *next++;
    if (one_call_a_turn && message.calls.size() > 1) {
      const auto end = std::find_if_not(next, messages.end(), is_result);
      append_call_by_call(list, message, std::vector<PastMessage>(next, end));
      next = end;
    } else {
      append_item(list, message.json());
    }
  }
  return "[" + list + "]";
}

}  // namespace snell::serve
