// Calls of tools in an answer, wherever its tokens happen to end.
#include "serve/openai/tool_calls.hpp"

#include <gtest/gtest.h>

namespace snell::serve {
namespace {

void expect_reading(ToolFormat format, std::string_view answer, const std::string& text,
                    const std::vector<ToolCall>& calls, Thinking thinking = Thinking::Unknown) {
  for (const size_t piece : {1, 3, 1000}) {
    ToolCallReader reader({format, {"f", "g"}}, thinking);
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
      "Wait <b>", {{"f", R"({"z": "}</tool_call>", "a": 1})"}, {"g", "{}"}});
}

TEST(ToolCalls, LlamasAreTheWholeAnswer) {
  expect_reading(ToolFormat::Llama,
                 R"( {"name": "f", "parameters": {"a": "\";"}}; {"name": "g", "parameters": {}})",
                 "", {{"f", R"({"a": "\";"})"}, {"g", "{}"}});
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

const std::string rejected = R"(<tool_call>{"name": "f"}</tool_call>)";
const std::string wanted = R"(<tool_call>{"name": "g"}</tool_call>)";

TEST(ToolCalls, ACallThatIsOnlyThoughtOfStaysText) {
  const std::string thought = "<think>I could send " + rejected + " but no.</think>";
  expect_reading(ToolFormat::Qwen, thought + "No.", thought + "No.", {});
  expect_reading(ToolFormat::Qwen, thought + "\n" + wanted, thought, {{"g", "{}"}});
  for (const std::string& text : {"\n<think>" + rejected, "<tool_call> is a tag. " + thought}) {
    expect_reading(ToolFormat::Qwen, text, text, {});
  }
  expect_reading(ToolFormat::Qwen, "<think><tool_call>{</think>" + wanted,
                 "<think><tool_call>{</think>", {{"g", "{}"}});
  expect_reading(ToolFormat::Llama, R"(<think>{"name": "f"}</think> {"name": "g"})",
                 R"(<think>{"name": "f"}</think>)", {{"g", "{}"}});
}

TEST(ToolCalls, ThePromptMayHaveStartedTheThinking) {
  EXPECT_EQ(thinking_after("assistant\n<think>\n"), Thinking::Open);
  EXPECT_EQ(thinking_after("assistant\n<think>\nOkay,"), Thinking::Open);
  EXPECT_EQ(thinking_after("assistant\n<think>\n\n</think>\n\n"), Thinking::Closed);
  EXPECT_EQ(thinking_after("assistant\n"), Thinking::Unknown);
  expect_reading(ToolFormat::Qwen, rejected + "</think>" + wanted, rejected + "</think>",
                 {{"g", "{}"}}, Thinking::Open);
  expect_reading(ToolFormat::Llama, R"({"name": "f"})", R"({"name": "f"})", {}, Thinking::Open);
}

TEST(ToolCalls, AMentionOfThinkingHidesNoCall) {
  for (const std::string text : {"<think>a</think>Write <think>.", "Write <think>."}) {
    expect_reading(ToolFormat::Qwen, text + wanted, text, {{"g", "{}"}});
  }
  expect_reading(ToolFormat::Qwen, "<think></think>" + wanted + "</think>",
                 "<think></think></think>", {{"g", "{}"}});
  expect_reading(ToolFormat::Qwen, wanted + "</think>", "</think>", {{"g", "{}"}},
                 Thinking::Closed);
}

TEST(ToolCalls, ThinkingMayHaveNoOpeningTag) {
  const std::string thought = "I could send " + rejected + " but no.</think>";
  expect_reading(ToolFormat::Qwen, thought + "No.", thought + "No.", {});
  expect_reading(ToolFormat::Qwen, thought + wanted, thought, {{"g", "{}"}});
  expect_reading(ToolFormat::Qwen, R"(<tool_call>{"name": "f", "arguments": {"a": "</think>"}})",
                 "", {{"f", R"({"a": "</think>"})"}});
}

TEST(ToolCalls, SpecialTokensOpenThinkingOnlyAtTheStartAndCloseItAnywhere) {
  ToolCallReader reader({ToolFormat::Qwen, {"f", "g"}});
  std::vector<ToolCall> calls;
  std::string shown = reader.push(rejected, false, calls);
  for (const char* token : {"</think>", "<think>"}) shown += reader.push_special(token);
  shown += reader.push(wanted, true, calls);
  EXPECT_EQ(shown, rejected);
  EXPECT_EQ(calls, (std::vector<ToolCall>{{"g", "{}"}}));
}

TEST(ToolCalls, AMalformedCallStaysTextAndHidesNoOther) {
  for (const std::string call : {R"({"name": "f", "args": {"a": 1}})", R"({"name": "f", "a": 1})",
                                 R"({"name": "f", "arguments": {"a": 1})"}) {
    const std::string text = "<tool_call>" + call + "</tool_call>";
    expect_reading(ToolFormat::Qwen, text + wanted, text, {{"g", "{}"}});
    expect_reading(ToolFormat::Llama, call, call, {});
  }
  expect_reading(ToolFormat::Llama, R"({"type": "function", "name": "f"})", "", {{"f", "{}"}});
}

TEST(ToolCalls, ArgumentsAreTheModelsOwnText) {
  const std::string arguments =
      R"({"id": 123456789012345678901, "x": [0.10000000000000000001, 1.50, 1E2], "s": "\u00e9<think>"})";
  expect_reading(ToolFormat::Qwen,
                 R"(<tool_call>{"n": [{"arguments": 1}], "argu\u006dents" : )" + arguments +
                     R"(, "name": "f", "z": 1}</tool_call>)" + wanted,
                 "", {{"f", arguments}, {"g", "{}"}});
  expect_reading(ToolFormat::Llama, R"({"name": "f", "parameters": )" + arguments + "}", "",
                 {{"f", arguments}});
}

TEST(ToolCalls, ATemplateThatRefusesOrDropsASecondCallTakesOneATurn) {
  const auto takes_one = [](const std::string& source) {
    return takes_one_call_a_turn(ChatTemplate("{% set calls = messages[1].tool_calls %}" + source));
  };
  EXPECT_TRUE(takes_one("{{ calls[0] }}"));
  EXPECT_TRUE(takes_one("{{ raise_exception('one') if calls | length > 1 else calls }}"));
  EXPECT_FALSE(takes_one("{{ calls }}"));
  EXPECT_FALSE(takes_one("no calls"));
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
