// A conversation, and what is asked of its next message, whichever protocol it came in.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace snell::serve {

struct Tool {
  std::string name;
  std::string schema;      ///< Of its arguments, as JSON.
  std::string definition;  ///< As JSON, in the form of OpenAI's chat completions.
  bool is_strict = false;  ///< Whether its arguments must follow the schema.
};

struct Call {
  std::string name;
  std::string arguments;  ///< JSON, as it was written.
  std::string id;

  bool operator==(const Call&) const = default;
};

struct ChatMessage {
  std::string role;
  std::string content;
  std::vector<Call> calls;
  /// What else the template is shown, such as `tool_call_id` and `reasoning_content`.
  std::map<std::string, std::string> fields;
};

struct ToolUse {
  std::vector<Tool> tools;
  bool is_required = false;
  std::optional<std::string> only;  ///< The one tool that may be called.
  bool is_parallel = true;          ///< Whether an answer may have several calls.
};

struct Chat {
  std::vector<ChatMessage> messages;
  ToolUse use;
  std::map<std::string, std::string> variables;  ///< More of them for the template, as JSON.
  std::optional<bool> wants_thinking;            ///< Unset leaves it to the template.
  bool continues = false;  ///< The answer goes on with the last message, which is the assistant's.
  bool adds_generation_prompt = true;

  bool starts_answer() const { return adds_generation_prompt && !continues; }
};

inline void add_paragraph(std::string& text, const std::string& more) {
  text += (text.empty() || more.empty() ? "" : "\n\n") + more;
}

}  // namespace snell::serve
