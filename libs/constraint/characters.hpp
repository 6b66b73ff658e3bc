// Sets of Unicode characters.
#pragma once

#include <compare>
#include <string_view>
#include <vector>

namespace snell::constraint {

inline constexpr char32_t last_character = 0x10FFFF;

struct Range {
  char32_t first = 0;
  char32_t last = 0;

  auto operator<=>(const Range&) const = default;
};

/// In order, and no two ranges touch.
using CharSet = std::vector<Range>;

/// Adds a range that starts no earlier than the set's last one.
void append(CharSet& set, Range range);
/// The set of ranges that come in any order.
CharSet united(std::vector<Range> ranges);
CharSet complement(const CharSet& set);
CharSet intersection(const CharSet& a, const CharSet& b);

/// The characters of a general category, such as "L" or "Lu". Empty if there is no such category.
CharSet category(std::string_view name);

/// All but the surrogates, which no text holds.
const CharSet& valid_characters();
/// Those that free text takes in nearly any constraint: all but quotes, backslashes, control
/// characters and line breaks. Most tokens have no others.
const CharSet& plain_characters();
bool has_all_plain(const CharSet& set);

}  // namespace snell::constraint
