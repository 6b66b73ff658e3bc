// What is found out about a chat template, and how a conversation is fitted to it.
#include "serve/chat/layout.hpp"

#include "../core/expect_error.hpp"
#include "reading.hpp"

namespace snell::serve {
namespace {

using testing::HasSubstr;

/// `calls` shows the message `m`'s calls, and `tail` ends the prompt.
ChatLayout layout_with(const std::string& calls, const std::string& tail = "") {
  return ChatLayout(ChatTemplate("{% for m in messages %}[{{ m.role }}]{{ m.content }}" + calls +
                                 ".{% endfor %}" + tail));
}

std::string each_call(const std::string& text) {
  return "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + text + "{% endfor %}";
}

Chat chat_with_tools() {
  return {.messages = {{"user", "Q"},
                       {"assistant", "", {{"f", R"({"a": 1})", "first"}, {"f", "{}", "second"}}},
                       {"tool", "R1", {}, {{"tool_call_id", "first"}}},
                       {"tool", "R2", {}, {{"tool_call_id", "second"}}}},
          .use = {{{"f", "{}", R"({"name": "f"})"}}}};
}

TEST(Layout, TheSyntaxOfCallsIsTheOneThatTheTemplateWrites) {
  const std::pair<const char*, const char*> cases[] = {
      {"Llama 3", R"({"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}})"},
      {"Hermes", "<tool_call>{{ f | tojson }}</tool_call>"},
      {"Mistral", "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"},
      {"gpt-oss",
       " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}"},
      {"DeepSeek-V3.1",
       "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{{ f.name + '<｜tool▁sep｜>' + f.arguments "
       "}}<｜tool▁call▁end｜>"}};
  for (const auto& [name, text] : cases)
    EXPECT_EQ(layout_with(each_call(text)).lay_out(chat_with_tools()).syntax.calls->name, name);
  expect_error([] { layout_with(each_call("{{ f.name }}()")).lay_out(chat_with_tools()); },
               {"cannot read"});
}

TEST(Layout, ATemplateThatDropsASecondCallOrWantsShortIdsGetsWhatItTakes) {
  const ChatLayout layout = layout_with(
      "{% if m.tool_calls %}{% set c = m.tool_calls[0] %}{{ c.id if c.id | length == 9 else "
      "raise_exception('id') }}<tool_call>{{ c.function | tojson }}</tool_call>{% endif %}"
      "{{ m.tool_call_id }}",
      "{{ tools }}");
  EXPECT_THAT(layout.lay_out(chat_with_tools()).text,
              testing::MatchesRegex(".*c00000000<.*R1c00000000.*c00000001<.*R2c00000001.*"));
}

TEST(Layout, ResultsComeInTheOrderOfTheirCalls) {
  Chat chat = chat_with_tools();
  std::swap(chat.messages[2], chat.messages[3]);
  const ChatLayout layout = layout_with(each_call("<tool_call>{{ f | tojson }}</tool_call>"));
  EXPECT_THAT(layout.lay_out(chat).text, testing::EndsWith("[tool]R1.[tool]R2."));
}

TEST(Layout, NoTextIsLostToATemplateThatRefusesOrDropsSome) {
  const ChatLayout layout(ChatTemplate(
      "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}"
      "{% for m in messages if m == messages[0] or m.role != 'system' %}[{{ m.role }}]{{ "
      "m.thinking }}"
      "{{ raise_exception('both') if m.tool_calls and m.content and m.thinking else m.content }}" +
      each_call("<tool_call>{{ f | tojson }}</tool_call>") + "{% endfor %}"));
  const Chat chat{.messages = {{"system", "A"},
                               {"system", "B"},
                               {"user", "C"},
                               {"assistant", "E", {{"f", "{}"}}, {{"reasoning", "D"}}},
                               {"system", "F"},
                               {"user", "G"}},
                  .use = {{{"f", "{}", R"({"function": {"name": "f"}})"}}}};
  EXPECT_THAT(
      layout.lay_out(chat).text,
      testing::AllOf(testing::StartsWith("f[system]A\n\nB[user]C[assistant]D\n\nE<tool_call>"),
                     testing::EndsWith("[user]F\n\nG")));
}

TEST(Layout, ATemplateThatKnowsNoToolsAndNoSystemGetsThemAsText) {
  const ChatPrompt prompt =
      layout_with("{{ raise_exception('role') if m.role not in ['user', 'assistant'] }}")
          .lay_out(chat_with_tools());
  EXPECT_EQ(prompt.syntax.calls->name, "Hermes");
  EXPECT_THAT(prompt.text,
              testing::StartsWith("[user]You can use these tools:\n<tools>\n{\"name\": \"f\"}\n"));
  EXPECT_THAT(
      prompt.text,
      HasSubstr("\n\nQ.[assistant]<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n"));
  EXPECT_THAT(
      prompt.text,
      testing::EndsWith(
          "[user]<tool_response>\nR1\n</tool_response>\n\n<tool_response>\nR2\n</tool_response>."));
}

TEST(Layout, ATemplateThatOnlyTellsHowToCallGetsPastCallsThatWay) {
  const std::string text = layout_with("", "{% if tools %}{{ tools }} Use <|tool_call|>{% endif %}")
                               .lay_out(chat_with_tools())
                               .text;
  EXPECT_THAT(text, testing::StartsWith(R"([user]Q.[assistant]<|tool_call|> [{"name": "f")"));
  EXPECT_THAT(text, HasSubstr("[tool]R1."));
}

TEST(Layout, OnlyWhatFollowsTheLastMessageOpensOrClosesThinking) {
  const auto state_after = [](const std::string& tail) {
    return layout_with("", tail).lay_out({.messages = {{"user", "<think>"}}}).syntax.state;
  };
  EXPECT_EQ(state_after("<think>\nOkay,"), Thinking::Open);
  EXPECT_EQ(state_after("<think>\n\n</think>\n\n"), Thinking::Closed);
  EXPECT_EQ(state_after(""), Thinking::Unknown);
  EXPECT_EQ(state_after("<|end|><|start|>assistant"), Thinking::Unknown);
}

TEST(Layout, ThinkingIsSwitchedOffEvenIfTheTemplateHasNoSwitch) {
  const Chat chat{.messages = {{"user", "Q"}}, .wants_thinking = false};
  EXPECT_EQ(layout_with("", "<think>").lay_out(chat).text, "[user]Q.<think></think>");
  EXPECT_EQ(
      layout_with("", "{{ '<think> </think>' if enable_thinking is false }}").lay_out(chat).text,
      "[user]Q.<think> </think>");
  EXPECT_EQ(layout_with("").lay_out(chat).text, "[user]Q.");
}

TEST(Layout, AContinuedMessageIsLeftOpen) {
  const ChatPrompt prompt =
      layout_with("", "{{ '>' if add_generation_prompt }}")
          .lay_out({.messages = {{"user", "Q"}, {"assistant", "<think>So "}}, .continues = true});
  EXPECT_EQ(prompt.text, "[user]Q.[assistant]<think>So ");
  EXPECT_EQ(prompt.syntax.state, Thinking::Open);
}

}  // namespace
}  // namespace snell::serve
