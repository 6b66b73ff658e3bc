// Calls of tools in an answer, wherever its tokens happen to end.
#include "serve/openai/tool_calls.hpp"

#include <gtest/gtest.h>

namespace snell::serve {
namespace {

void expect_reading(ToolFormat format, std::string_view answer, const std::string& text,
                    const std::vector<ToolCall>& calls) {
  for (const size_t piece : {1, 3, 1000}) {
    ToolCallReader reader({format, {"f", "g"}});
    std::string shown;
    std::vector<ToolCall> found;
    for (size_t at = 0; at < answer.size(); at += piece) {
      shown += reader.push(answer.substr(at, piece), at + piece >= answer.size(), found);
    }
    EXPECT_EQ(shown, text) << piece;
    EXPECT_EQ(found, calls) << answer << piece;
  }
}

TEST(ToolCalls, QwensAreTakenOutOfTheText) {
  expect_reading(
      ToolFormat::Qwen,
      "Wait <b>\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"z\": \"}</tool_call>\", "
      "\"a\": 1}}\n</tool_call>\n<tool_call>{\"name\": \"g\"}</tool_call>\n",
      "Wait <b>", {{"f", R"({"z":"}</tool_call>","a":1})"}, {"g", "{}"}});
}

TEST(ToolCalls, LlamasAreTheWholeAnswer) {
  expect_reading(ToolFormat::Llama,
                 R"( {"name": "f", "parameters": {"a": "\";"}}; {"name": "g", "parameters": {}})",
                 "", {{"f", R"({"a":"\";"})"}, {"g", "{}"}});
}

TEST(ToolCalls, WhatIsNoCallLosesNothing) {
  for (const std::string text :
       {"a <tool_call>oops</tool_call> b ", R"(<tool_call>{"name": "h"}</tool_call>)", " \n",
        R"(x <tool_call>{"name": "f", "argu)", "a <tool_", R"({"name": "h", "parameters": {}})",
        R"({"name": "f", "parameters": {}} or so)", R"(Say {"name": "f", "parameters": {}})"}) {
    expect_reading(ToolFormat::Qwen, text, text, {});
    expect_reading(ToolFormat::Llama, text, text, {});
  }
}

TEST(ToolCalls, TheFormatIsTheOneThatTheTemplateWrites) {
  const auto format_of = [](const std::string& before, const std::string& key) {
    return tool_format_of(ChatTemplate("{% set f = messages[1].tool_calls[0].function %}" + before +
                                       R"({"name": "{{ f.name }}", ")" + key +
                                       R"(": {{ f.arguments | tojson }}})"));
  };
  EXPECT_EQ(format_of("", "parameters"), ToolFormat::Llama);
  EXPECT_EQ(format_of("<tool_call>\n", "arguments"), ToolFormat::Qwen);
  EXPECT_EQ(format_of("[TOOL_CALLS]", "arguments"), ToolFormat::None);
}

}  // namespace
}  // namespace snell::serve
