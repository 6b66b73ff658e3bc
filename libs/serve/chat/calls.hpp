// Reading and writing calls of tools, in any syntax of the table.
#pragma once

#include "serve/chat/chat.hpp"
#include "serve/chat/syntax.hpp"

namespace snell::serve {

struct CallList {
  /// Yes if it has calls and more text cannot add one.
  Fit fit = Fit::No;
  std::vector<Call> calls;
  /// One more that is being written, with the start of its arguments.
  std::optional<Call> unfinished;
  size_t length = 0;  ///< Of the calls' text, once it is known.
};

/// The calls that `text` starts with. They end before one that is malformed or names none of the
/// tools. With `at_end` no more text will come, and the last marks may be missing.
CallList read_calls(std::string_view text, const CallSyntax& syntax, std::span<const Tool> tools,
                    bool at_end);

/// The arguments stay JSON, which `read_calls` takes in every style.
std::string write_calls(std::span<const Call> calls, const CallSyntax& syntax);

}  // namespace snell::serve
