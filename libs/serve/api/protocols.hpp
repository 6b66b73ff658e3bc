// The routes that a language model answers. Each reads its request's body and refuses what is left.
#pragma once

#include "serve/api/task.hpp"

namespace snell::serve {

using ModelRoute = Response(ServedModel& served, Parameters& body, Request& request);

// completions.cpp
ModelRoute complete_text, complete_chat;
/// The messages and tools of a chat completion.
Chat read_openai_chat(Parameters& body);

// responses.cpp
ModelRoute create_response;

// anthropic.cpp
ModelRoute create_message, count_message_tokens;
std::string anthropic_error(const HttpError& error);

// tokens.cpp
ModelRoute tokenize, detokenize;

}  // namespace snell::serve
