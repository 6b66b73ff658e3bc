// Thinking, text and calls of tools in an answer.
#include <random>

#include "reading.hpp"
#include "serve/chat/rules.hpp"
#include "serve/http/json_text.hpp"

namespace snell::serve {
namespace {

const AnswerSyntax hermes = syntax_named("Hermes");
const AnswerSyntax llama = syntax_named("Llama 3");
const AnswerSyntax xml = syntax_named("Qwen's XML");
const AnswerSyntax harmony = syntax_named("gpt-oss", 3);
const std::string rejected = R"(<tool_call>{"name": "f"}</tool_call>)";
const std::string wanted = R"(<tool_call>{"name": "g"}</tool_call>)";

AnswerSyntax after_prompt(AnswerSyntax syntax, Thinking state) {
  syntax.state = state;
  return syntax;
}

TEST(Answers, CallsAreTakenOutOfTheText) {
  expect_reading(
      hermes,
      "Wait <b>\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"z\": \"}</tool_call>\", "
      "\"a\": 1}}\n</tool_call>\n<tool_call>{\"name\": \"g\"}</tool_call>\n",
      {said("Wait <b>"), called("f", R"({"z": "}</tool_call>", "a": 1})"), called("g")});
  expect_reading(llama,
                 R"( {"name": "f", "parameters": {"a": "\";"}}; {"name": "g", "parameters": {}})",
                 {called("f", R"({"a": "\";"})"), called("g")});
}

TEST(Answers, EachFamilysCallsAreRead) {
  const std::string arguments = R"({"s": "é"})";
  const std::pair<const char*, std::string> answers[] = {
      {"Mistral's list",
       R"([TOOL_CALLS][{"name": "f", "arguments": {"s": "é"}, "id": "a"}, {"name": "g"}])"},
      {"Granite 3", R"(<|tool_call|>[{"arguments": {"s": "é"}, "name": "f"},{"name": "g"}])"},
      {"Mistral", R"([TOOL_CALLS]f[ARGS]{"s": "é"}[TOOL_CALLS]g[ARGS]{})"},
      {"Mistral with ids",
       R"([TOOL_CALLS]f[CALL_ID]x1[ARGS]{"s": "é"}[TOOL_CALLS]g[CALL_ID]x2[ARGS]{})"},
      {"DeepSeek-V3.1",
       R"(<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{"s": "é"}<｜tool▁call▁end｜>)"
       "<｜tool▁call▁begin｜>g<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"},
      {"Qwen's XML",
       "<tool_call>\n<function=f>\n<parameter=s>\né\n</parameter>\n</function>\n</tool_call>\n"
       "<tool_call>\n<function=g>\n</function>\n</tool_call>"}};
  for (const auto& [name, answer] : answers)
    expect_reading(syntax_named(name), "So. " + answer,
                   {said("So."), called("f", arguments), called("g")});
}

TEST(Answers, AValueInXmlHasTheTypeOfItsParameter) {
  const auto expect = [](const std::string& key, const std::string& value,
                         const std::string& json) {
    expect_reading(
        xml,
        "<tool_call><function=f><parameter=" + key + ">\n" + value + "\n</parameter></function>",
        {called("f", "{\"" + key + "\": " + json + "}")});
  };
  expect("s", "12", R"("12")");
  expect("s", " a\n\"</param\n", R"(" a\n\"</param\n")");
  expect("n", "123456789012345678901", "123456789012345678901");
  expect("n", "many", R"("many")");
  expect("o", "None", "null");
  expect("o", "true", R"("true")");
  expect("r", "[1, 2]", "[1, 2]");
  expect("unlisted", "True", "true");
}

TEST(Answers, GemmasArgumentsBecomeJson) {
  expect_reading(syntax_named("Gemma 4", 2),
                 "<|channel>thought\nWhy\n<channel|>"
                 R"(<|tool_call>call:f{a b:1.50,o:{k:[<|"|>"v:}<|"|>,true],e:{}}}<tool_call|>)",
                 {thought("Why"), called("f", R"({"a b":1.50,"o":{"k":["\"v:}",true],"e":{}}})")});
}

TEST(Answers, GptOssHasAChannelForEachPart) {
  const std::string why = "<|channel|>analysis<|message|>Why<|end|><|start|>assistant";
  expect_reading(harmony, why + "<|channel|>final<|message|>So.", {thought("Why"), said("So.")});
  expect_reading(harmony, "<|channel|>final <|constrain|>json<|message|>{}", {said("{}")});
  expect_reading(harmony, why + why + "<|channel|>final<|message|>So.",
                 {thought("WhyWhy"), said("So.")});
  for (const char* call : {"<|channel|>commentary to=functions.g <|constrain|>json<|message|>{}",
                           " to=functions.g<|channel|>commentary json<|message|>{}"}) {
    expect_reading(harmony, why + call, {thought("Why"), called("g")});
    expect_reading(harmony,
                   why + "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant" + call,
                   {thought("Why"), said("Wait."), called("g")});
  }
}

TEST(Answers, WhatIsNoCallLosesNothing) {
  for (const std::string text :
       {"a <tool_call>oops</tool_call> b ", R"(<tool_call>{"name": "h"}</tool_call>)", " \n",
        R"(x <tool_call>{"name": "f", "argu)", "a <tool_", R"({"name": "h", "parameters": {}})",
        R"(Say {"name": "f", "parameters": {}})", "<tool_call>\n<function=ff>\n</function>",
        "<thin"}) {
    for (const AnswerSyntax& syntax : {hermes, llama, xml, syntax_named("none")})
      expect_reading(syntax, text, {said(text)});
  }
}

TEST(Answers, AMalformedCallStaysTextAndHidesNoOther) {
  for (const std::string call :
       {R"({"name": "f", "args": {"a": 1}})", R"({"name": "f", "a": 1})",
        R"({"name": "f", "arguments": {"a": 1})", R"({"name": "f", "arguments": {a}})"}) {
    const std::string text = "<tool_call>" + call + "</tool_call>";
    expect_reading(hermes, text + wanted, {said(text), called("g")});
    expect_reading(llama, call, {said(call)});
  }
  const std::string more = R"({"name": "f", "parameters": {}} or so)";
  expect_reading(llama, more, {said(more)});
  const std::string unclosed =
      "<tool_call><function=f><parameter=s>a\n<parameter=n>1</parameter></function>";
  expect_reading(xml, unclosed, {said(unclosed)});
  expect_reading(llama, R"({"name": "f", "parameters": {"a": 1}, "name": "g"})",
                 {called("g", R"({"a": 1})")}, true);
  expect_reading(llama, R"({"type": "function", "name": "f"})", {called("f")});
}

TEST(Answers, AStreamGetsACallAsItIsWritten) {
  const auto so_far = [](const AnswerSyntax& syntax, std::string_view text) {
    return read_in_steps(syntax, text, 1, true, false).pieces;
  };
  const std::vector begun = {called("f", R"({"s": "ab)")};
  EXPECT_EQ(so_far(hermes, R"(<tool_call>{"name": "f", "arguments": {"s": "ab)"), begun);
  EXPECT_EQ(so_far(xml, "<tool_call><function=f><parameter=s>\nab\n</p"), begun);
  AnswerSyntax thinker = hermes;
  thinker.may_think = true;
  EXPECT_EQ(so_far(thinker, wanted + "a"), std::vector<Piece>());
  EXPECT_EQ(so_far(thinker, "<think></think>" + wanted), std::vector{called("g")});
}

TEST(Answers, ACallThatIsOnlyThoughtOfIsNotMade) {
  const std::string weighing = "I could send " + rejected + " but no.";
  const std::string thinking = "<think>\n" + weighing + "\n</think>\n\n";
  expect_reading(hermes, thinking + "No.", {thought(weighing), said("No.")});
  expect_reading(hermes, thinking + wanted, {thought(weighing), called("g")});
  expect_reading(hermes, "\n<think>" + rejected, {thought(rejected)});
  expect_reading(hermes, "<think><tool_call>{</think>" + wanted,
                 {thought("<tool_call>{"), called("g")});
  expect_reading(llama, R"(<think>{"name": "f"}</think> {"name": "g"})",
                 {thought(R"({"name": "f"})"), called("g")});
  expect_reading(after_prompt(hermes, Thinking::Open), rejected + "</think>" + wanted,
                 {thought(rejected), called("g")});
}

TEST(Answers, AContinuedThoughtKeepsItsFirstSpace) {
  AnswerSyntax syntax = after_prompt(hermes, Thinking::Open);
  syntax.may_open_thinking = false;
  expect_reading(syntax, " two", {thought(" two")});
}

TEST(Answers, AMentionOfThinkingHidesNoCall) {
  expect_reading(hermes, "Write <think>." + wanted, {said("Write <think>."), called("g")});
  expect_reading(hermes, "<think></think>" + wanted + "</think>", {called("g"), said("</think>")});
  expect_reading(after_prompt(hermes, Thinking::Closed), wanted + "</think>",
                 {called("g"), said("</think>")});
}

TEST(Answers, ThinkingWithNoOpeningMarkStaysTextButHidesItsCalls) {
  const std::string thinking = "I could send " + rejected + " but no.</think>";
  AnswerSyntax syntax = hermes;
  for (const bool may_think : {false, true}) {
    syntax.may_think = may_think;
    expect_reading(syntax, thinking + "No.", {said(thinking + "No.")}, !may_think);
    expect_reading(syntax, thinking + wanted, {said(thinking), called("g")}, !may_think);
    expect_reading(syntax, R"(<tool_call>{"name": "f", "arguments": {"a": "</think>"}})",
                   {called("f", R"({"a": "</think>"})")});
  }
}

TEST(Answers, OnlyTheSpecialTokensOfMarksAreWanted) {
  AnswerReader reader(harmony, false);
  for (const char* token : {"<|channel|>", "<|message|>", "<|constrain|>", "<|end|>"})
    EXPECT_TRUE(reader.wants(token));
  EXPECT_FALSE(reader.wants("<|endoftext|>"));
}

TEST(Answers, ArgumentsAreTheModelsOwnText) {
  const std::string arguments =
      R"({"id": 123456789012345678901, "x": [0.10000000000000000001, 1.50, 1E2], "s": "\u00e9<think>"})";
  expect_reading(hermes,
                 R"(<tool_call>{"n": [{"arguments": 1}], "argu\u006dents" : )" + arguments +
                     R"(, "name": "f", "z": 1}</tool_call>)" + wanted,
                 {called("f", arguments), called("g")});
}

TEST(Answers, WithoutParallelCallsOnlyTheFirstIsMade) {
  AnswerSyntax syntax = hermes;
  syntax.use.is_parallel = false;
  expect_reading(syntax, wanted + rejected + "." + rejected, {called("g"), said(".")});
}

TEST(Answers, EverySyntaxReadsWhatItWritesAndItsConstraintAllowsThat) {
  const std::vector<Call> calls = {{"f", R"({"s": "a", "n": 1})"}, {"g", "{}"}};
  for (const CallSyntax& each : call_syntaxes()) {
    AnswerSyntax syntax = syntax_named(each.name);
    const std::string text = write_calls(std::span(calls).first(each.is_single ? 1 : 2), each);
    const Reading reading = read_in_steps(syntax, text, 1, true);
    ASSERT_EQ(reading.pieces.size(), each.is_single ? 1 : 2) << text;
    EXPECT_EQ(OrderedJson::parse(reading.pieces[0].text), OrderedJson::parse(calls[0].arguments));
    if (each.style == ArgumentStyle::Xml) continue;
    syntax.use.is_required = true;
    const Constraint constraint = constraint_on_answer(syntax, {}).value();
    EXPECT_TRUE(constraint.matches(text)) << text;
    const Call wrong{"f", R"({"s": 1})"};
    EXPECT_FALSE(constraint.matches(write_calls({&wrong, 1}, each))) << text;
  }
}

TEST(Answers, AStrictToolConstrainsItsCallsAfterTheThinkingAndLeavesTextFree) {
  AnswerSyntax syntax = xml;
  EXPECT_FALSE(constraint_on_answer(syntax, {}));
  syntax.may_think = syntax.use.tools[0].is_strict = true;
  const Constraint constraint = constraint_on_answer(syntax, {}).value();
  const auto call = [](const std::string& list) {
    return "<tool_call>\n<function=f>\n<parameter=s>\na\n</parameter>\n<parameter=r>\n" + list +
           "\n</parameter>\n</function>\n</tool_call>";
  };
  EXPECT_TRUE(constraint.matches("Any text."));
  EXPECT_TRUE(constraint.matches("<think>" + call("no") + "</think>\n\nSo. " + call("[1, 2]")));
  EXPECT_FALSE(constraint.matches(call("[1, 2, 3]")));
  EXPECT_FALSE(constraint.matches("<tool_call>\n<function=f>\n</function>\n</tool_call>"));
}

TEST(Answers, RandomMarksReadTheSameHoweverTheyAreCut) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 1500; trial++) {
    const CallSyntax& calls = call_syntaxes()[trial % call_syntaxes().size()];
    const AnswerSyntax syntax = syntax_named(calls.name, calls.is_single ? 3 : 0);
    const Call whole{"f", R"({"s": "a"})"};
    const std::string words[] = {calls.openings()[0],
                                 usual_text(calls.after_name),
                                 std::string(calls.end),
                                 std::string(calls.list_end),
                                 std::string(syntax.thinking->start),
                                 std::string(syntax.thinking->end),
                                 write_calls({&whole, 1}, calls),
                                 R"({"name": "f", "arguments": )",
                                 "<parameter=s>",
                                 "</parameter>",
                                 R"(<|"|>)",
                                 "f",
                                 "{",
                                 "}",
                                 "]",
                                 "\"",
                                 ":",
                                 "\n"};
    std::string answer;
    for (int i = 0; i < 8; i++) answer += words[random() % std::size(words)];
    const std::vector<Piece> pieces = read_in_steps(syntax, answer, answer.size(), false).pieces;
    for (const Piece& piece : pieces)
      EXPECT_TRUE(piece.kind != Piece::Kind::Call || parse_if_valid(piece.text));
    expect_reading(syntax, answer, pieces, true);
  }
}

}  // namespace
}  // namespace snell::serve
