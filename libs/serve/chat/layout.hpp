// A conversation as a model's prompt, with whatever its chat template cannot show put into words.
//
// What a template can show, and in which syntax, is found by giving it a few small conversations.
#pragma once

#include "serve/chat/reader.hpp"
#include "snell/chat_template.hpp"

namespace snell::serve {

struct ChatPrompt {
  std::string text;
  AnswerSyntax syntax;
};

class ChatLayout {
 public:
  explicit ChatLayout(ChatTemplate source);

  /// Throws Error if the template refuses the conversation.
  ChatPrompt lay_out(Chat chat) const;

 private:
  /// The template's text for a conversation that it can take as it is.
  std::string render(const Chat& chat) const;
  /// The same, or empty if it refuses.
  std::string try_render(const Chat& chat) const;
  /// The same, up to the end of the last message's own text.
  std::string render_open(Chat chat) const;
  void find_how_calls_are_shown();
  void find_how_thinking_is_shown();
  /// Rewrites what the template would refuse or leave out.
  void adapt(Chat& chat) const;
  /// What the template puts after the last message that the answer does not continue.
  std::string text_after_history(Chat chat) const;

  ChatTemplate template_;
  const ThinkingSyntax* thinking_ = thinking_syntaxes().data();
  const CallSyntax* calls_ = call_syntaxes().data();
  bool may_think_ = false;
  bool shows_system_ = false;
  bool shows_later_system_ = false;
  bool shows_tools_ = false;
  bool needs_descriptions_ = false;
  bool shows_calls_ = false;
  bool shows_text_before_calls_ = true;
  bool takes_one_call_a_turn_ = false;
  bool takes_arguments_as_text_ = false;
  bool needs_short_ids_ = false;
};

}  // namespace snell::serve
