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

struct Tools {
  ToolFormat format = ToolFormat::None;
  std::set<std::string> names;
};

struct ToolCall {
  std::string name;
  std::string arguments;  ///< A JSON object.

  bool operator==(const ToolCall&) const = default;
};

/// What only looks like a call, or names no tool, stays text.
class ToolCallReader {
 public:
  explicit ToolCallReader(Tools tools) : tools_(std::move(tools)) {}

  /// Returns the text that is known to be no part of a call, and adds to `calls`.
  std::string push(std::string_view text, bool at_end, std::vector<ToolCall>& calls);

 private:
  std::string read_llama(bool at_end, std::vector<ToolCall>& calls);
  std::string read_qwen(bool at_end, std::vector<ToolCall>& calls);
  std::optional<ToolCall> parse(std::string_view text) const;
  std::string release(size_t bytes);

  Tools tools_;
  std::string held_;
  bool follows_call_ = false;
};

}  // namespace snell::serve
