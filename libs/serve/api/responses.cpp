// OpenAI's /v1/responses. The server keeps no response, so each request has its whole conversation.
#include <ctime>

#include "serve/api/block_reply.hpp"
#include "serve/api/protocols.hpp"

namespace snell::serve {
namespace {

/// The items of one turn of the assistant's become one message, as do system messages in a row.
void read_item(Parameters& item, std::vector<ChatMessage>& messages) {
  const auto last = [&](const std::string& role) -> ChatMessage& {
    const bool joins = role != "user" && !messages.empty() && messages.back().role == role;
    return joins ? messages.back() : messages.emplace_back(role);
  };
  const std::string type = item.one_of(
      "type", {"message", "function_call", "function_call_output", "reasoning"}, "message");
  if (type == "message") {
    const std::string role = item.one_of("role", {"system", "developer", "user", "assistant"});
    item.required("content");
    add_paragraph(last(role == "developer" ? "system" : role).content,
                  read_text_parts(item, "content", {"input_text", "output_text"}));
  } else if (type == "function_call") {
    last("assistant")
        .calls.push_back({item.required_text("name"), read_arguments(item, "arguments"),
                          item.required_text("call_id")});
  } else if (type == "function_call_output") {
    messages.push_back({.role = "tool",
                        .content = read_text_parts(item, "output", {"input_text"}),
                        .fields = {{"tool_call_id", item.required_text("call_id")}}});
  } else if (const std::string text = read_text_parts(item, "content", {"reasoning_text"});
             !text.empty()) {
    add_paragraph(last("assistant").fields["reasoning_content"], text);
  }
}

Chat read_response_chat(Parameters& body) {
  Chat chat{.use = {.is_parallel = body.flag("parallel_tool_calls").value_or(true)}};
  if (const auto instructions = body.text("instructions"))
    chat.messages.push_back({"system", *instructions});
  if (body.required("input").is_string()) {
    chat.messages.push_back({"user", body.required_text("input")});
  } else {
    for (Parameters& item : body.objects("input")) read_item(item, chat.messages);
  }
  for (Parameters& tool : body.objects("tools")) {
    tool.one_of("type", {"function"});
    chat.use.tools.push_back(read_tool(tool, "parameters"));
  }
  if (const OrderedJson* choice = body.find("tool_choice"); choice && choice->is_object()) {
    Parameters named = body.object("tool_choice");
    named.one_of("type", {"function"});
    choose_tools(body, chat.use, "required", named.required_text("name"));
  } else {
    choose_tools(body, chat.use, body.one_of("tool_choice", {"auto", "none", "required"}, "auto"),
                 {});
  }
  if (std::optional<Parameters> reasoning = body.object_if_given("reasoning")) {
    read_effort(*reasoning, "effort", chat);
    reasoning->pass_over({"summary", "generate_summary"});
    reasoning->refuse_the_rest();
  }
  return chat;
}

/// The members of a response that repeat its request.
OrderedJson repeated_members(Parameters& body, const std::string& model) {
  OrderedJson members = {{"id", fresh_id("resp_")},
                         {"object", "response"},
                         {"created_at", std::time(nullptr)},
                         {"model", model},
                         {"store", false},
                         {"parallel_tool_calls", true},
                         {"tool_choice", "auto"},
                         {"tools", OrderedJson::array()}};
  for (const char* name :
       {"parallel_tool_calls", "tool_choice", "tools", "instructions", "metadata",
        "max_output_tokens", "reasoning", "temperature", "top_p", "text"}) {
    if (const OrderedJson* given = body.find(name)) members[name] = *given;
  }
  return members;
}

class ResponseReply final : public BlockReply {
 public:
  explicit ResponseReply(OrderedJson repeated) : repeated_(std::move(repeated)) {}

  std::string begin(const Usage& usage) override {
    const std::string created = event("created", {{"response", body(usage)}});
    return created + event("in_progress", {{"response", body(usage)}});
  }

  std::string end(const Usage& usage) override {
    return event(status(), {{"response", body(usage)}});
  }

  std::string fail(const HttpError& error) override {
    OrderedJson response = body({});
    response["status"] = "failed";
    response["error"] = {{"code", "server_error"}, {"message", error.what()}};
    return event("failed", {{"response", std::move(response)}});
  }

 private:
  std::string event(const std::string& name, const OrderedJson& members) {
    OrderedJson data = {{"type", "response." + name}, {"sequence_number", events_++}};
    data.update(members);
    return typed_event(data);
  }

  /// An event about the last block.
  std::string block_event(const std::string& name, OrderedJson members) {
    const size_t index = blocks().size() - 1;
    members["output_index"] = index;
    if (!members.contains("item")) {
      members["item_id"] = item_id(index);
      if (blocks().back().kind != Piece::Kind::Call) members["content_index"] = 0;
    }
    if (name.starts_with("output_text")) members["logprobs"] = OrderedJson::array();
    return event(name, members);
  }

  /// What the events call the last block's text.
  std::string text_name() const {
    const Piece::Kind kind = blocks().back().kind;
    return kind == Piece::Kind::Text   ? "output_text"
           : kind == Piece::Kind::Call ? "function_call_arguments"
                                       : "reasoning_text";
  }

  std::string open() override {
    OrderedJson item = item_json(blocks().size() - 1, "in_progress");
    if (!item.contains("content")) return block_event("output_item.added", {{"item", item}});
    const OrderedJson part = item["content"][0];
    item["content"].clear();
    const std::string added = block_event("output_item.added", {{"item", item}});
    return added + block_event("content_part.added", {{"part", part}});
  }

  std::string extend(const std::string& text) override {
    return block_event(text_name() + ".delta", {{"delta", text}});
  }

  std::string close() override {
    const auto& [kind, text, name] = blocks().back();
    const OrderedJson item =
        item_json(blocks().size() - 1, ending() == Ending::Length ? "incomplete" : "completed");
    std::string events =
        block_event(text_name() + ".done", kind == Piece::Kind::Call
                                               ? OrderedJson{{"name", name}, {"arguments", text}}
                                               : OrderedJson{{"text", text}});
    if (item.contains("content"))
      events += block_event("content_part.done", {{"part", item["content"][0]}});
    return events + block_event("output_item.done", {{"item", item}});
  }

  std::string item_id(size_t index) const {
    const Piece::Kind kind = blocks()[index].kind;
    return id_of(index, kind == Piece::Kind::Text   ? "msg_"
                        : kind == Piece::Kind::Call ? "fc_"
                                                    : "rs_");
  }

  OrderedJson item_json(size_t index, std::string_view state) const {
    const auto& [kind, text, name] = blocks()[index];
    const OrderedJson none = OrderedJson::array();
    OrderedJson item = {{"id", item_id(index)}, {"status", state}};
    if (kind == Piece::Kind::Call) {
      item.update({{"type", "function_call"},
                   {"call_id", id_of(index, "call_")},
                   {"name", name},
                   {"arguments", text}});
    } else if (kind == Piece::Kind::Text) {
      item.update({{"type", "message"}, {"role", "assistant"}});
      item["content"][0] = {{"type", "output_text"}, {"text", text}, {"annotations", none}};
    } else {
      item.update({{"type", "reasoning"}, {"summary", none}});
      item["content"][0] = {{"type", "reasoning_text"}, {"text", text}};
    }
    return item;
  }

  std::string status() const {
    return ending() == Ending::None     ? "in_progress"
           : ending() == Ending::Length ? "incomplete"
                                        : "completed";
  }

  OrderedJson body(const Usage& usage) const override {
    OrderedJson::array_t output;
    for (size_t i = 0; i < blocks().size(); i++)
      output.push_back(item_json(i, i + 1 == blocks().size() ? status() : "completed"));
    OrderedJson response = repeated_;
    response["status"] = status();
    response["output"] = std::move(output);
    for (const char* name : {"error", "incomplete_details", "usage"}) response[name] = nullptr;
    if (ending() == Ending::Length) response["incomplete_details"]["reason"] = "max_output_tokens";
    if (ending() == Ending::None) return response;
    response["usage"] = {{"input_tokens", usage.prompt_tokens},
                         {"input_tokens_details",
                          {{"cached_tokens", usage.reused_tokens}, {"cache_write_tokens", 0}}},
                         {"output_tokens", usage.completion_tokens},
                         {"output_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}},
                         {"total_tokens", usage.prompt_tokens + usage.completion_tokens}};
    return response;
  }

  OrderedJson repeated_;
  int64_t events_ = 0;
};

}  // namespace

Response create_response(ServedModel& served, Parameters& body, Request& request) {
  for (const char* name : {"previous_response_id", "conversation"}) {
    if (body.find(name))
      throw body.error(name,
                       "is not supported, since no response is kept: send the whole conversation");
  }
  Task task = read_task(body, served, "stop");
  task.options.max_tokens = body.integer("max_output_tokens", 0, INT64_MAX);
  if (std::optional<Parameters> text = body.object_if_given("text")) {
    if (const auto format = text->object_if_given("format")) read_format(*format, task);
    text->only("verbosity", R"("medium")");
    text->refuse_the_rest();
  }
  set_chat(body, "input", read_response_chat(body), served, task);
  if (const OrderedJson* included = body.find("include");
      included &&
      std::count(included->begin(), included->end(), "message.output_text.logprobs") > 0)
    throw body.error("include", "cannot have log-probabilities: ask /v1/chat/completions for them");
  body.only("top_logprobs", "0");
  body.only("background", "false");
  body.only("truncation", R"("disabled")");
  body.pass_over({"stream_options", "client_metadata"});
  const auto reply = std::make_shared<ResponseReply>(repeated_members(body, served.name));
  body.refuse_the_rest();
  return generate(served, request, std::make_shared<const Task>(std::move(task)), reply);
}

}  // namespace snell::serve
