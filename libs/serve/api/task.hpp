// What a request asks a language model to do, and the parameters that all protocols read alike.
//
// Each function throws HttpError, naming the parameter, for whatever cannot be honoured.
#pragma once

#include "serve/api/served_model.hpp"

namespace snell::serve {

using Prompt = std::vector<int32_t>;

struct Task {
  static constexpr size_t max_choices = 64;

  std::vector<Prompt> prompts;
  std::string prompt_parameter;  ///< The part of the request that they come from.
  size_t n = 1;                  ///< Answers to each prompt.
  SequenceOptions options;
  std::vector<std::string> stop;
  AnswerSyntax syntax;
  bool stream = false;
};

std::vector<int32_t> read_ids(Parameters& from, const std::string& parameter, int64_t vocabulary);

/// Reads `stream`, the fields that steer sampling, and the constraints of vLLM and llama.cpp.
Task read_task(Parameters& body, const ServedModel& served, const std::string& stop_parameter);

/// A format of OpenAI's or Anthropic's, whose `type` is "text", "json_object" or "json_schema". Its
/// `schema` may lie one level down, in `json_schema`.
void read_format(Parameters format, Task& task);

/// `schema_parameter` is the member of `tool` that has the schema. Unless a `definition` is given,
/// one is made from the tool's members.
Tool read_tool(Parameters& tool, const std::string& schema_parameter,
               std::string_view definition = {});
/// `choice` is "auto", "none" or "required". With a `name`, just that tool has to be called.
void choose_tools(Parameters& body, ToolUse& use, std::string_view choice,
                  const std::optional<std::string>& name);
/// How hard the model should think, in the member `parameter`.
void read_effort(Parameters& from, const std::string& parameter, Chat& chat);
/// A string, or a list of parts whose `type` is one of these, which are joined by newlines.
std::string read_text_parts(Parameters& from, const std::string& parameter,
                            const std::vector<std::string_view>& types);
/// A past call's arguments: an object, or a string that holds one.
std::string read_arguments(Parameters& call, const std::string& parameter);

/// Adds `chat_template_kwargs` to the chat, and makes it the task's prompt. The constraint so far
/// becomes that of the answer's text.
void set_chat(Parameters& body, const std::string& parameter, Chat chat, const ServedModel& served,
              Task& task);

}  // namespace snell::serve
