#include "serve/chat/syntax.hpp"

#include <algorithm>

#include "serve/http/json_text.hpp"

namespace snell::serve {

std::span<const ThinkingSyntax> thinking_syntaxes() {
  static const ThinkingSyntax table[] = {
      {"<think>", "</think>"},
      // Mistral.
      {"[THINK]", "[/THINK]"},
      // Gemma 4.
      {"<|channel>thought\n", "<channel|>"},
      // gpt-oss, where each part of an answer is a message of its own.
      {"<|channel|>analysis<|message|>",
       "<|end|><|start|>assistant",
       "<|channel|>final{}<|message|>",
       {"<|channel|>commentary<|message|>", "<|end|><|start|>assistant"}},
  };
  return table;
}

std::span<const CallSyntax> call_syntaxes() {
  using enum ArgumentStyle;
  static const CallSyntax table[] = {
      {.name = "Hermes", .starts = {"<tool_call>\n"}, .end = "\n</tool_call>", .separator = "\n"},
      {.name = "Qwen's XML",
       .starts = {"<tool_call>\n<function="},
       .after_name = ">\n",
       .style = Xml,
       .end = "\n</function>\n</tool_call>",
       .separator = "\n"},
      {.name = "gpt-oss",
       .starts = {"<|channel|>commentary to=functions.", "<|channel|>analysis to=functions.",
                  "to=functions."},
       .after_name = "{ <|constrain|>json}<|message|>",
       .style = Json,
       .is_single = true},
      {.name = "Gemma 4", .starts = {"<|tool_call>call:"}, .style = Gemma, .end = "<tool_call|>"},
      {.name = "Mistral's list",
       .list_start = "[TOOL_CALLS] [",
       .starts = {""},
       .separator = " , ",
       .list_end = " ]"},
      {.name = "Mistral", .starts = {"[TOOL_CALLS]"}, .after_name = "[ARGS]", .style = Json},
      {.name = "Mistral with ids",
       .starts = {"[TOOL_CALLS]"},
       .after_name = "[CALL_ID]{a1b2c3d4e}[ARGS]",
       .style = Json},
      {.name = "DeepSeek-V3",
       .list_start = "<｜tool▁calls▁begin｜>",
       .starts = {"<｜tool▁call▁begin｜>function<｜tool▁sep｜>"},
       .after_name = "\n```json\n",
       .style = Json,
       .end = "\n```<｜tool▁call▁end｜>",
       .separator = "\n",
       .list_end = "<｜tool▁calls▁end｜>"},
      {.name = "DeepSeek-V3.1",
       .list_start = "<｜tool▁calls▁begin｜>",
       .starts = {"<｜tool▁call▁begin｜>"},
       .after_name = "<｜tool▁sep｜>",
       .style = Json,
       .end = "<｜tool▁call▁end｜>",
       .list_end = "<｜tool▁calls▁end｜>"},
      {.name = "Granite 3",
       .list_start = "<|tool_call|> [",
       .starts = {""},
       .separator = " , ",
       .list_end = " ]"},
      {.name = "Llama 3", .starts = {""}, .key = "parameters", .separator = " ; "},
  };
  return table;
}

std::vector<std::string> CallSyntax::openings() const {
  std::vector<std::string> all;
  for (const std::string_view start : starts) all.push_back(std::string(list_start).append(start));
  return all;
}

std::string CallSyntax::first_tag() const {
  const std::string opening = openings()[0];
  return opening.substr(0, opening.find_first_of(" \n"));
}

Fit take_mark(std::string_view& text, std::string_view pattern) {
  constexpr size_t longest_gap = 64;
  std::string_view rest = text;
  for (; !pattern.empty(); pattern.remove_prefix(1)) {
    if (pattern[0] == ' ' || pattern[0] == '\n') {
      rest = after_blanks(rest);
    } else if (pattern[0] == '{') {
      Fit fit = Fit::No;
      for (size_t gap = 0; fit == Fit::No && gap <= std::min(longest_gap, rest.size()); gap++) {
        std::string_view later = rest.substr(gap);
        fit = take_mark(later, pattern.substr(pattern.find('}') + 1));
        if (fit == Fit::Yes) text = later;
      }
      return fit;
    } else if (rest.empty() || rest[0] != pattern[0]) {
      return rest.empty() ? Fit::SoFar : Fit::No;
    } else {
      rest.remove_prefix(1);
    }
  }
  text = rest;
  return Fit::Yes;
}

std::string usual_text(std::string_view pattern) {
  std::string text(pattern);
  std::erase_if(text, [](char c) { return c == '{' || c == '}'; });
  return text;
}

}  // namespace snell::serve
