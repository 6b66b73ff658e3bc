// Finding the calls of tools in a model's answer, as it is generated.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "snell/chat_template.hpp"

namespace snell::serve {

enum class ToolFormat : uint8_t {
  None,
  Llama,  ///< The whole answer is {"name": …, "parameters": …}, or several with ; between them.
  Qwen,   ///< <tool_call>{"name": …, "arguments": …}</tool_call>, anywhere in the answer.
};

/// How the template writes a call, which is how the model was taught to.
ToolFormat tool_format_of(const ChatTemplate& layout);
/// Whether the template shows a message with one call, but refuses or cuts one with two.
bool takes_one_call_a_turn(const ChatTemplate& layout);

enum class Thinking : uint8_t {
  Unknown,  ///< No tag has come. Some models think without opening it, and only close it.
  Open,
  Closed,
};

/// How the answer starts, given the text that the template puts after the last message.
Thinking thinking_after(std::string_view generation_prompt);

struct Tools {
  ToolFormat format = ToolFormat::None;
  std::set<std::string> names;
};

struct ToolCall {
  std::string name;
  std::string arguments;  ///< A JSON object, as the model wrote it.

  bool operator==(const ToolCall&) const = default;
};

/// What only looks like a call, or names no tool, stays text. So does the thinking, where a model
/// weighs calls that it may not make. Only the prompt or the start of the answer opens it, and the
/// first </think> closes it. That tag may come with no opening one, so calls are held back until
/// the answer ends.
class ToolCallReader {
 public:
  explicit ToolCallReader(Tools tools, Thinking thinking = Thinking::Unknown)
      : tools_(std::move(tools)), thinking_(thinking) {}

  /// Returns the text that is known to be no part of a call, and adds to `calls` at the end.
  std::string push(std::string_view text, bool at_end, std::vector<ToolCall>& calls);
  /// The same for a special token, which shows no text, but may open or close the thinking.
  std::string push_special(std::string_view token);

 private:
  /// What a <tool_call> tag starts: a call, or else only the tag's own text.
  struct Tagged {
    size_t end;
    std::optional<ToolCall> call;
  };

  std::string read_thinking(bool at_end);
  std::string read_unopened_thinking(bool at_end);
  std::string read_llama(bool at_end, std::vector<ToolCall>& calls);
  std::string read_qwen(bool at_end, std::vector<ToolCall>& calls);
  /// The next <tool_call> that an object follows, or may still follow.
  size_t find_call_tag(size_t from) const;
  Tagged read_tagged(size_t start) const;
  std::optional<ToolCall> parse(std::string_view text) const;
  /// What is held from the first character at or after `at` that is not blank.
  std::string_view after_blanks(size_t at) const;
  /// The length of what is held, less an end that may be the start of `tag`.
  size_t length_before_partial(std::string_view tag) const;
  std::string release(size_t bytes);

  Tools tools_;
  Thinking thinking_;
  bool is_at_start_ = true;
  std::string held_;
};

}  // namespace snell::serve
