// Answers as the choices of one of OpenAI's completions or chat completions.
#pragma once

#include "serve/api/generation.hpp"

namespace snell::serve {

struct CompletionStyle {
  bool is_chat = false;
  bool echo = false;
  bool shows_ids = false;
  bool ends_with_usage = false;  ///< For a stream.
  /// Asks for vLLM's `prompt_logprobs`, with this many of the likeliest tokens.
  std::optional<int> prompt_alternatives;
};

std::shared_ptr<Reply> completion_reply(const ServedModel& served, std::shared_ptr<const Task> task,
                                        const CompletionStyle& style);

}  // namespace snell::serve
