// Reading an answer whole and as a stream, wherever its tokens happen to end.
#pragma once

#include <gmock/gmock.h>

#include "serve/chat/reader.hpp"
#include "serve/http/json_text.hpp"

namespace snell::serve {

inline std::ostream& operator<<(std::ostream& out, const Piece& piece) {
  return out << static_cast<int>(piece.kind) << piece.name << "<" << piece.text << ">";
}

inline Piece said(const std::string& text) { return {Piece::Kind::Text, text}; }
inline Piece thought(const std::string& text) { return {Piece::Kind::Reasoning, text}; }
inline Piece called(const std::string& name, const std::string& arguments = "{}") {
  return {Piece::Kind::Call, arguments, name};
}

/// The tool "f" has parameters of several types, and "g" has none.
inline AnswerSyntax syntax_named(std::string_view name, size_t thinking = 0) {
  const auto calls = std::ranges::find(call_syntaxes(), name, &CallSyntax::name);
  const Tool f{"f", R"({"type": "object", "required": ["s"], "properties": {"s": {"type": "string"},
    "n": {"type": "integer"}, "o": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "r": {"$ref": "#/$defs/R"}}, "$defs": {"R": {"type": "array", "maxItems": 2}}})"};
  return {.thinking = &thinking_syntaxes()[thinking],
          .state = Thinking::Unknown,
          .calls = calls == call_syntaxes().end() ? nullptr : &*calls,
          .use = {{f, {"g", R"({"type": "object", "properties": {}})"}}}};
}

struct Reading {
  std::vector<Piece> pieces;
  bool has_false_call = false;
};

/// If the answer `ends`, the calls that a stream has left unfinished are taken out.
inline Reading read_in_steps(const AnswerSyntax& syntax, std::string_view answer, size_t step,
                             bool is_stream, bool ends = true) {
  AnswerReader reader(syntax, is_stream);
  Reading reading;
  for (size_t at = 0; at < answer.size();) {
    size_t end = std::min(at + step, answer.size());
    while (end < answer.size() && (answer[end] & 0xC0) == 0x80) end++;
    reader.push(answer.substr(at, end - at), ends && end == answer.size(), reading.pieces);
    at = end;
  }
  reading.has_false_call = reader.has_false_call();
  if (!ends) return reading;
  std::vector<Piece> kept;
  for (const Piece& piece : reading.pieces) {
    if (is_stream && piece.kind == Piece::Kind::Call && !parse_if_valid(piece.text)) continue;
    const bool goes_on =
        !kept.empty() && kept.back().kind == Piece::Kind::Text && piece.kind == Piece::Kind::Text;
    (goes_on ? kept.back() : kept.emplace_back(piece.kind, "", piece.name)).text += piece.text;
  }
  reading.pieces = kept;
  return reading;
}

/// A stream gives the same, or with `may_be_false` says that it has given a false call.
inline void expect_reading(const AnswerSyntax& syntax, std::string_view answer,
                           const std::vector<Piece>& pieces, bool may_be_false = false) {
  for (const size_t step : {1, 3, 1000}) {
    for (const bool is_stream : {false, true}) {
      const Reading reading = read_in_steps(syntax, answer, step, is_stream);
      if (reading.has_false_call && is_stream && may_be_false) continue;
      EXPECT_FALSE(reading.has_false_call) << answer;
      EXPECT_EQ(reading.pieces, pieces) << answer << " in steps of " << step << ", " << is_stream;
    }
  }
}

}  // namespace snell::serve
