// What a request for a completion or a chat completion asks for.
#pragma once

#include "serve/openai/generator.hpp"
#include "serve/openai/tool_calls.hpp"

namespace snell::serve {

struct ServedModel {
  std::string name;
  const BatchedModel& model;
  SamplingOptions defaults;
  std::optional<ChatTemplate> chat_template = model.chat_template();
  ToolFormat tool_format = chat_template ? tool_format_of(*chat_template) : ToolFormat::None;
  bool one_call_a_turn = chat_template && takes_one_call_a_turn(*chat_template);

  /// Throws a 404 unless that is its name.
  void require_name(const std::string& wanted) const;
};

struct CompletionRequest {
  bool is_chat = false;
  std::vector<Order> orders;  ///< One for each choice: `n` for each prompt.
  size_t n = 1;
  std::vector<std::string> stop;
  bool echo = false;
  bool stream = false;
  bool include_usage = false;
  bool return_token_ids = false;
  Tools tools;
  bool parallel_tool_calls = true;
  Thinking thinking = Thinking::Unknown;  ///< As the prompt leaves it.
};

/// Throws HttpError, naming the parameter, for whatever cannot be honoured.
CompletionRequest read_completion_request(std::string_view body, bool is_chat,
                                          const ServedModel& served);

}  // namespace snell::serve
