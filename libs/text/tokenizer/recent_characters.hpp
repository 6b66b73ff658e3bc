// Letters, marks and numbers that are newer than PCRE2's tables.
//
// The reference tokenizer knows Unicode 16 and PCRE2 may know only Unicode 14, so \p{L} would cut
// words of recent characters in other places. Patterns therefore see an older character in their
// stead.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace snell::text {

/// `text` with each recent character replaced by one of the same category and the same length in
/// bytes, or nothing if it has none.
std::optional<std::string> disguise_recent_characters(std::string_view text);

}  // namespace snell::text
