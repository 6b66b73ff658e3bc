// How models mark their thinking and their calls of tools: a table of each.
//
// A mark is a pattern. In it, a space or a newline stands for any run of blanks, even an empty one,
// and {TEXT} stands for any 64 bytes or fewer, which are usually TEXT. All else stands for itself.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace snell::serve {

struct ThinkingSyntax {
  std::string_view start, end;
  std::string_view text_start;           ///< Before the answer's own text.
  std::vector<std::string_view> silent;  ///< Other marks that are no part of the text.
};

enum class ArgumentStyle : uint8_t {
  BesideName,  ///< The call is one JSON object, with a member for the name and one for them.
  Json,
  Xml,    ///< <parameter=KEY>VALUE</parameter>, where a string has no quotes.
  Gemma,  ///< JSON whose keys have no quotes, and whose strings stand between two <|"|>.
};

/// Calls are written as `list_start`, the calls with `separator` between them, and `list_end`. A
/// call is a start, the name, `after_name`, the arguments and `end`.
struct CallSyntax {
  std::string_view name;
  std::string_view list_start;
  /// The usual one comes first. If it and `list_start` are empty, the calls are the whole answer.
  std::vector<std::string_view> starts;
  std::string_view after_name;
  ArgumentStyle style = ArgumentStyle::BesideName;
  std::string_view key = "arguments";  ///< Of the arguments, if they are beside the name.
  std::string_view end, separator, list_end;
  bool is_single = false;  ///< A call ends the answer.

  bool is_whole_answer() const { return list_start.empty() && starts[0].empty(); }
  /// The patterns that the first call can begin with.
  std::vector<std::string> openings() const;
  /// The usual opening up to its first blank, such as "<tool_call>".
  std::string first_tag() const;
};

/// The first row of each table serves a model whose template shows none.
std::span<const ThinkingSyntax> thinking_syntaxes();
std::span<const CallSyntax> call_syntaxes();

/// The marks of ArgumentStyle::Xml, which has one newline on each side of a value, and of Gemma's.
inline constexpr std::string_view xml_key_start = "<parameter=", xml_value_end = "</parameter>";
inline constexpr std::string_view gemma_quote = R"(<|"|>)";

enum class Fit : uint8_t {
  No,
  SoFar,  ///< The text ends before it is known.
  Yes,
};

/// Whether `text` starts with the pattern. If so, that start is removed.
Fit take_mark(std::string_view& text, std::string_view pattern);
/// The pattern's usual text.
std::string usual_text(std::string_view pattern);

}  // namespace snell::serve
