#include "serve/openai/messages.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <list>
#include <map>
#include <span>
#include <utility>

#include "serve/openai/json_text.hpp"

namespace snell::serve {
namespace {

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

OrderedJson read_past_call(Parameters& call, std::string_view text) {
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
  return {{"id", call.text("id").value_or("")},
          {"type", "function"},
          {"function",
           {{"name", function.required_text("name")}, {"arguments", verbatim_json(arguments)}}}};
}

OrderedJson read_message(Parameters& message, std::string_view text) {
  std::string role = message.required_text("role");
  if (role == "developer") role = "system";
  if (role != "system" && role != "user" && role != "assistant" && role != "tool") {
    throw message.error("role", "must be system, developer, user, assistant or tool");
  }
  if (role != "assistant" && role != "tool") message.required("content");
  OrderedJson result = {{"role", role}, {"content", read_content(message)}};
  for (const char* name : {"name", "tool_call_id", "reasoning_content", "thinking", "reasoning"}) {
    if (const auto value = message.text(name)) result[name] = *value;
  }
  const std::vector<std::string_view> calls = item_texts(member_text(text, "tool_calls"));
  for (size_t i = 0; Parameters & call : message.objects("tool_calls"))
    result["tool_calls"].push_back(read_past_call(call, calls.at(i++)));
  // Clients send an answer back as they got it.
  for (const char* name : {"annotations", "parsed", "refusal"}) message.find(name);
  message.refuse_the_rest();
  return result;
}

/// For each call, the place of its result, if it has one. A result is found by its id. Those whose
/// id is that of no call go, in their order, to the calls that are left.
std::vector<std::optional<size_t>> match_results(const OrderedJson& calls,
                                                 std::span<const OrderedJson> results) {
  std::multimap<std::string, size_t> unanswered;
  for (size_t call = 0; call < calls.size(); call++)
    unanswered.emplace(calls[call]["id"].get<std::string>(), call);
  std::vector<std::optional<size_t>> places(calls.size());
  std::list<size_t> strays;
  for (size_t result = 0; result < results.size(); result++) {
    const auto [call, end] = unanswered.equal_range(results[result].value("tool_call_id", ""));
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
void append_call_by_call(OrderedJson& list, const OrderedJson& message,
                         std::span<const OrderedJson> results) {
  const OrderedJson& calls = message["tool_calls"];
  const std::vector<std::optional<size_t>> places = match_results(calls, results);
  const OrderedJson silent = {{"role", message["role"]}, {"content", ""}};
  std::vector<bool> is_shown(results.size());
  for (size_t call = 0; call < places.size(); call++) {
    list.push_back(call == 0 ? message : silent);
    list.back()["tool_calls"] = OrderedJson::array({calls[call]});
    if (!places[call]) continue;
    list.push_back(results[*places[call]]);
    is_shown[*places[call]] = true;
  }
  for (size_t result = 0; result < results.size(); result++) {
    if (!is_shown[result]) list.push_back(results[result]);
  }
}

}  // namespace

OrderedJson read_messages(Parameters& body, std::string_view text, bool one_call_a_turn) {
  std::vector<OrderedJson> messages;
  const std::vector<std::string_view> texts = item_texts(member_text(text, "messages"));
  for (Parameters& message : body.objects("messages"))
    messages.push_back(read_message(message, texts.at(messages.size())));
  if (messages.empty()) throw body.error("messages", "must have a message");
  const auto is_result = [](const OrderedJson& each) { return each["role"] == "tool"; };
  OrderedJson list;
  for (auto next = messages.begin(); next != messages.end();) {
    const OrderedJson& message = *next++;
    if (one_call_a_turn && message.contains("tool_calls") && message["tool_calls"].size() > 1) {
      const auto end = std::find_if_not(next, messages.end(), is_result);
      append_call_by_call(list, message, {next, end});
      next = end;
    } else {
      list.push_back(message);
    }
  }
  return list;
}

}  // namespace snell::serve
