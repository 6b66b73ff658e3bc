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
/// Whether the prompt ends with <think>, so that the answer starts in the middle of thinking.
bool opens_thinking(std::string_view prompt);

struct Tools {
  ToolFormat format = ToolFormat::None;
  std::set<std::string> names;
};

struct ToolCall {
  std::string name;
  std::string arguments;  ///< A JSON object, as the model wrote it.

  bool operator==(const ToolCall&) const = default;
};

/// What only looks like a call, or names no tool, stays text. So does all that lies between <think>
/// and </think>, where a model weighs calls that it may not make.
class ToolCallReader {
 public:
  explicit ToolCallReader(Tools tools, bool is_thinking = false)
      : tools_(std::move(tools)), is_thinking_(is_thinking) {}

  /// Returns the text that is known to be no part of a call, and adds to `calls`.
  std::string push(std::string_view text, bool at_end, std::vector<ToolCall>& calls);
  /// The same for a special token, which shows no text, but may start or end the thinking.
  std::string push_special(std::string_view token);

 private:
  // Each of these three reads as far as it can, or until the thinking starts or ends.
  std::string read_thinking(bool at_end);
  std::string read_llama(bool at_end, std::vector<ToolCall>& calls);
  std::string read_qwen(bool at_end, std::vector<ToolCall>& calls);
  std::optional<ToolCall> parse(std::string_view text) const;
  /// The length of what is held, less an end that may be the start of `tag`.
  size_t length_before_partial(std::string_view tag) const;
  std::string release(size_t bytes);

  Tools tools_;
  bool is_thinking_;
  std::string held_;
  bool follows_call_ = false;
};

}  // namespace snell::serve
