// A request's messages, put into the form that chat templates take.
#pragma once

#include "serve/openai/parameters.hpp"

namespace snell::serve {

/// As a JSON list, in which a content is one string and a call's arguments are an object. With
/// `one_call_a_turn`, a message with several calls becomes a turn for each, followed by its result.
/// `text` is the body as it was written. Throws HttpError, naming the parameter.
OrderedJson read_messages(Parameters& body, std::string_view text, bool one_call_a_turn);

}  // namespace snell::serve
