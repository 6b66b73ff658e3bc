// The constraint on an answer, from what the request demands of its text and its calls.
#pragma once

#include "serve/chat/reader.hpp"
#include "snell/constraint.hpp"

namespace snell::serve {

/// Unset if nothing is demanded. `text` constrains an answer that calls no tool. Both it and the
/// calls begin after the thinking, and `syntax` is told if that leaves no room for any. Throws
/// Error if a strict tool's schema cannot be enforced.
std::optional<Constraint> constraint_on_answer(AnswerSyntax& syntax,
                                               const std::optional<Constraint>& text);

}  // namespace snell::serve
