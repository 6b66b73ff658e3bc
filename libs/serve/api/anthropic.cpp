// Anthropic's /v1/messages.
#include "serve/api/block_reply.hpp"
#include "serve/api/protocols.hpp"

namespace snell::serve {
namespace {

/// Blocks join the last message if it has their role. A tool's result is a message of its own.
void read_blocks(Parameters& message, std::vector<ChatMessage>& messages) {
  const std::string role = message.one_of("role", {"user", "assistant", "system"});
  const auto own = [&]() -> ChatMessage& {
    return !messages.empty() && messages.back().role == role ? messages.back()
                                                             : messages.emplace_back(role);
  };
  if (!message.required("content").is_array())
    return add_paragraph(own().content, message.required_text("content"));
  for (Parameters& block : message.objects("content")) {
    const std::string type =
        role == "assistant"
            ? block.one_of("type", {"text", "thinking", "redacted_thinking", "tool_use"})
            : block.one_of("type", {"text", "tool_result"});
    if (type == "text") {
      add_paragraph(own().content, block.required_text("text"));
    } else if (type == "thinking") {
      add_paragraph(own().fields["reasoning_content"], block.required_text("thinking"));
    } else if (type == "tool_use") {
      own().calls.push_back(
          {block.required_text("name"), read_arguments(block, "input"), block.required_text("id")});
    } else if (type == "tool_result") {
      const char* label = block.flag("is_error") == true ? "Error: " : "";
      messages.push_back({.role = "tool",
                          .content = label + read_text_parts(block, "content", {"text"}),
                          .fields = {{"tool_call_id", block.required_text("tool_use_id")}}});
    }
  }
}

Task read_message_task(Parameters& body, const ServedModel& served) {
  Task task = read_task(body, served, "stop_sequences");
  task.options.max_tokens = body.integer("max_tokens", 0, INT64_MAX);
  Chat chat;
  if (body.find("system"))
    chat.messages.push_back({"system", read_text_parts(body, "system", {"text"})});
  body.required("messages");
  for (Parameters& message : body.objects("messages")) read_blocks(message, chat.messages);
  chat.continues = !chat.messages.empty() && chat.messages.back().role == "assistant" &&
                   chat.messages.back().calls.empty();

  for (Parameters& tool : body.objects("tools")) {
    tool.one_of("type", {"custom"}, "");
    chat.use.tools.push_back(read_tool(tool, "input_schema"));
  }
  std::optional<Parameters> choice = body.object_if_given("tool_choice");
  const std::string kind =
      choice ? choice->one_of("type", {"auto", "none", "any", "tool"}) : "auto";
  chat.use.is_parallel = !choice || choice->flag("disable_parallel_tool_use") != true;
  choose_tools(body, chat.use, kind == "any" ? "required" : kind,
               kind == "tool" ? std::optional(choice->required_text("name")) : std::nullopt);

  if (std::optional<Parameters> output = body.object_if_given("output_config")) {
    read_effort(*output, "effort", chat);
    if (const auto format = output->object_if_given("format")) read_format(*format, task);
    output->refuse_the_rest();
  }
  if (std::optional<Parameters> thinking = body.object_if_given("thinking"))
    chat.wants_thinking =
        thinking->one_of("type", {"enabled", "adaptive", "disabled"}) != "disabled";
  set_chat(body, "messages", std::move(chat), served, task);
  body.pass_over({"context_management"});
  body.refuse_the_rest();
  return task;
}

class MessageReply final : public BlockReply {
 public:
  explicit MessageReply(std::string model) : model_(std::move(model)) {}

  std::string begin(const Usage& usage) override {
    return typed_event({{"type", "message_start"}, {"message", body(usage)}});
  }

  std::string end(const Usage& usage) override {
    return typed_event(
               {{"type", "message_delta"}, {"delta", stop_json()}, {"usage", usage_json(usage)}}) +
           typed_event({{"type", "message_stop"}});
  }

  std::string fail(const HttpError& error) override {
    return typed_event(OrderedJson::parse(anthropic_error(error)));
  }

 private:
  std::string open() override {
    const size_t index = blocks().size() - 1;
    return typed_event(
        {{"type", "content_block_start"}, {"index", index}, {"content_block", block_json(index)}});
  }

  std::string extend(const std::string& text) override {
    const Piece::Kind kind = blocks().back().kind;
    const auto [type, key] = kind == Piece::Kind::Text ? std::pair{"text_delta", "text"}
                             : kind == Piece::Kind::Call
                                 ? std::pair{"input_json_delta", "partial_json"}
                                 : std::pair{"thinking_delta", "thinking"};
    return typed_event({{"type", "content_block_delta"},
                        {"index", blocks().size() - 1},
                        {"delta", {{"type", type}, {key, text}}}});
  }

  std::string close() override {
    return typed_event({{"type", "content_block_stop"}, {"index", blocks().size() - 1}});
  }

  OrderedJson block_json(size_t index) const {
    const auto& [kind, text, name] = blocks()[index];
    if (kind == Piece::Kind::Text) return {{"type", "text"}, {"text", text}};
    if (kind == Piece::Kind::Reasoning)
      return {{"type", "thinking"}, {"thinking", text}, {"signature", ""}};
    return {{"type", "tool_use"},
            {"id", id_of(index, "toolu_")},
            {"name", name},
            {"input", verbatim_json(text.empty() ? "{}" : text)}};
  }

  OrderedJson stop_json() const {
    const bool has_string = ending() == Ending::Stop && !stop_string().empty();
    return {{"stop_reason", ending() == Ending::None     ? OrderedJson()
                            : ending() == Ending::Calls  ? "tool_use"
                            : ending() == Ending::Length ? "max_tokens"
                            : has_string                 ? "stop_sequence"
                                                         : "end_turn"},
            {"stop_sequence", has_string ? OrderedJson(stop_string()) : OrderedJson()}};
  }

  /// Here the tokens that the cache held do not count as input.
  static OrderedJson usage_json(const Usage& usage) {
    return {{"input_tokens", usage.prompt_tokens - usage.reused_tokens},
            {"cache_read_input_tokens", usage.reused_tokens},
            {"output_tokens", usage.completion_tokens}};
  }

  OrderedJson body(const Usage& usage) const override {
    OrderedJson::array_t content;
    for (size_t i = 0; i < blocks().size(); i++) content.push_back(block_json(i));
    OrderedJson message = {{"id", id_of(0, "msg_")},        {"type", "message"},
                           {"role", "assistant"},           {"model", model_},
                           {"content", std::move(content)}, {"usage", usage_json(usage)}};
    message.update(stop_json());
    return message;
  }

  std::string model_;
};

}  // namespace

std::string anthropic_error(const HttpError& error) {
  static const std::map<int, std::string> types = {
      {401, "authentication_error"}, {403, "permission_error"}, {404, "not_found_error"},
      {413, "request_too_large"},    {429, "rate_limit_error"}, {503, "overloaded_error"}};
  const std::string type = types.contains(error.status) ? types.at(error.status)
                           : error.status >= 500        ? "api_error"
                                                        : "invalid_request_error";
  return json_text({{"type", "error"}, {"error", {{"type", type}, {"message", error.what()}}}});
}

Response create_message(ServedModel& served, Parameters& body, Request& request) {
  return generate(served, request, std::make_shared<const Task>(read_message_task(body, served)),
                  std::make_shared<MessageReply>(served.name));
}

Response count_message_tokens(ServedModel& served, Parameters& body, Request& /*request*/) {
  return {.body = json_text({{"input_tokens", read_message_task(body, served).prompts[0].size()}})};
}

}  // namespace snell::serve
