// Rewriting a conversation for a chat template that cannot show all of it.
#pragma once

#include "serve/chat/calls.hpp"

namespace snell::serve {

using ChatMessages = std::vector<ChatMessage>;

/// Most templates show no ids, so results have to come in the order of their calls. With
/// `one_call_a_turn`, a message with several calls becomes a turn for each, followed by its result.
ChatMessages with_results_in_order(const ChatMessages& messages, bool one_call_a_turn);
/// The text of a message that has calls becomes the end of its thinking.
void move_text_beside_calls(ChatMessages& messages);
/// The first system messages become one, and later ones the user's.
void keep_one_system_message(ChatMessages& messages);
/// Each id becomes nine letters and digits, as Mistral's templates demand.
void shorten_ids(ChatMessages& messages);
/// Adds the tools, and how to call them, to the system message.
void describe_tools(ChatMessages& messages, std::span<const Tool> tools, const CallSyntax& syntax);
/// Calls become their message's text.
void write_out_calls(ChatMessages& messages, const CallSyntax& syntax);
/// Results become the user's text, as does a system message, and join the user's next message.
void give_role_to_user(ChatMessages& messages, std::string_view role);

}  // namespace snell::serve
