// Requests to OpenAI's /v1/completions and /v1/chat/completions.
#include <fmt/core.h>

#include "serve/api/completion_reply.hpp"
#include "serve/api/protocols.hpp"

namespace snell::serve {
namespace {

/// A text, a list of ids, or a list of either.
std::vector<Prompt> read_prompts(Parameters& body, const ServedModel& served) {
  const auto read_one = [&](const OrderedJson& prompt) {
    if (prompt.is_string())
      return served.tokenizer_for(body, "prompt").encode(prompt.get<std::string>());
    if (is_id_list(prompt)) return prompt.get<Prompt>();
    throw body.error("prompt", "must be a string, a list of token ids, or a list of those");
  };
  const OrderedJson& given = body.required("prompt");
  if (!given.is_array() || given.empty() || given[0].is_number()) return {read_one(given)};
  if (given.size() > Task::max_choices) {
    throw body.error("prompt", fmt::format("has more than {} prompts", Task::max_choices));
  }
  std::vector<Prompt> prompts;
  for (const OrderedJson& prompt : given) prompts.push_back(read_one(prompt));
  return prompts;
}

ChatMessage read_message(Parameters& message) {
  std::string role = message.one_of("role", {"system", "developer", "user", "assistant", "tool"});
  if (role == "developer") role = "system";
  if (role != "assistant" && role != "tool") message.required("content");
  ChatMessage read{role, read_text_parts(message, "content", {"text"})};
  for (const char* name : {"name", "tool_call_id", "reasoning_content", "thinking", "reasoning"}) {
    if (const auto value = message.text(name)) read.fields[name] = *value;
  }
  for (Parameters& call : message.objects("tool_calls")) {
    call.one_of("type", {"function"}, "");
    Parameters function = call.object("function");
    read.calls.push_back({function.required_text("name"), read_arguments(function, "arguments"),
                          call.text("id").value_or("")});
  }
  // Clients send an answer back as they got it.
  message.pass_over({"annotations", "parsed", "refusal", "cache_control"});
  message.refuse_the_rest();
  return read;
}

ToolUse read_chat_tools(Parameters& body) {
  ToolUse use{.is_parallel = body.flag("parallel_tool_calls").value_or(true)};
  for (Parameters& tool : body.objects("tools")) {
    tool.one_of("type", {"function"}, "");
    Parameters function = tool.object("function");
    use.tools.push_back(read_tool(function, "parameters", tool.written()));
  }
  if (const OrderedJson* choice = body.find("tool_choice"); choice && choice->is_object()) {
    Parameters named = body.object("tool_choice");
    named.one_of("type", {"function"}, "");
    choose_tools(body, use, "required", named.object("function").required_text("name"));
  } else {
    choose_tools(body, use, body.one_of("tool_choice", {"auto", "none", "required"}, "auto"), {});
  }
  return use;
}

/// Reads what both routes share, before the prompt is read.
Task read_completion_task(Parameters& body, const ServedModel& served) {
  Task task = read_task(body, served, "stop");
  task.options.max_tokens = body.integer("max_tokens", 0, INT64_MAX);
  task.n = body.integer("n", 1, Task::max_choices).value_or(1);
  if (const auto format = body.object_if_given("response_format")) read_format(*format, task);
  return task;
}

/// Reads the rest of what they share, and answers.
Response complete(ServedModel& served, Parameters& body, Request& request, Task task,
                  CompletionStyle style) {
  style.shows_ids = body.flag("return_token_ids").value_or(false);
  style.prompt_alternatives = body.integer("prompt_logprobs", 0, SequenceOptions::max_alternatives);
  task.options.prompt_logprobs =
      std::max(style.prompt_alternatives, style.echo ? task.options.logprobs : std::nullopt);
  if (std::optional<Parameters> streaming = body.object_if_given("stream_options")) {
    style.ends_with_usage = streaming->flag("include_usage").value_or(false);
    streaming->pass_over({"include_obfuscation"});
    streaming->refuse_the_rest();
  }
  body.only("modalities", R"(["text"])");
  body.only("verbosity", R"("medium")");
  body.only("best_of", "1");
  body.only("suffix", R"("")");
  body.refuse_the_rest();
  if (task.prompts.size() * task.n > Task::max_choices) {
    throw body.error("n", fmt::format("makes more than {} choices in all", Task::max_choices));
  }
  const auto shared = std::make_shared<const Task>(std::move(task));
  return generate(served, request, shared, completion_reply(served, shared, style));
}

}  // namespace

Chat read_openai_chat(Parameters& body) {
  Chat chat{.use = read_chat_tools(body),
            .continues = body.flag("continue_final_message").value_or(false)};
  for (Parameters& message : body.objects("messages"))
    chat.messages.push_back(read_message(message));
  read_effort(body, "reasoning_effort", chat);
  chat.adds_generation_prompt = body.flag("add_generation_prompt").value_or(true);
  if (chat.continues && !chat.messages.empty() &&
      (chat.messages.back().role != "assistant" || !chat.messages.back().calls.empty()))
    throw body.error("continue_final_message", "needs the assistant's text as the last message");
  return chat;
}

Response complete_text(ServedModel& served, Parameters& body, Request& request) {
  Task task = read_completion_task(body, served);
  task.options.max_tokens = task.options.max_tokens.value_or(16);
  task.options.logprobs = body.integer("logprobs", 0, SequenceOptions::max_alternatives);
  task.prompts = read_prompts(body, served);
  task.prompt_parameter = "prompt";
  return complete(served, body, request, std::move(task),
                  {.echo = body.flag("echo").value_or(false)});
}

Response complete_chat(ServedModel& served, Parameters& body, Request& request) {
  Task task = read_completion_task(body, served);
  SequenceOptions& options = task.options;
  if (const auto given = body.integer("max_completion_tokens", 0, INT64_MAX))
    options.max_tokens = given;
  const int64_t alternatives =
      body.integer("top_logprobs", 0, SequenceOptions::max_alternatives).value_or(0);
  if (body.flag("logprobs").value_or(false)) options.logprobs = alternatives;
  if (!options.logprobs && alternatives > 0) throw body.error("top_logprobs", "needs 'logprobs'");
  set_chat(body, "messages", read_openai_chat(body), served, task);
  return complete(served, body, request, std::move(task), {.is_chat = true});
}

}  // namespace snell::serve
